"""Finds what a hook, its builds and `uncompile` do to the process. It needs a new process, which has had no build."""

import logging
import operator
import os
import signal
import sys
import threading
import warnings
from collections import Counter
from types import ModuleType

fork_handlers = []


def _noting(register):
    def register_at_fork(**handlers):
        fork_handlers.append(sys._getframe(1).f_globals["__name__"])
        register(**handlers)

    return register_at_fork


def _namespaces():
    """Of all Python modules and classes but ours."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not name.startswith("cython.cimports"):  # other names of modules
            yield name, module, object.__getattribute__(module, "__dict__")
    kinds, pending = {}, [object]
    while pending:
        new = {id(kind): kind for kind in type.__subclasses__(pending.pop()) if id(kind) not in kinds}
        kinds |= new
        pending += new.values()
    yield from ((f"{kind.__module__}.{kind.__qualname__}", kind, vars(kind)) for kind in kinds.values())


def _is_ours(value):
    function = value.__func__ if type(value) is staticmethod else value
    home = function.__globals__.get("__name__") if type(function) is type(_is_ours) else type(value).__module__
    return str(home).startswith("monai_trt")


class Census:
    """Compares other packages' attributes with what they were, however we have come to replace them."""

    def __init__(self):
        self._before = [
            (path, owner, attributes, list(attributes.values()), dict(attributes))
            for path, owner, attributes in _namespaces()
            if not path.startswith(("monai_trt", "tests", "__main__"))
        ]

    def replaced(self):
        """By name, what was there before we put something of ours in its place."""
        found = {}
        for path, owner, attributes, values, before in self._before:
            if _is_ours(owner):
                found[f"{path}.__class__"] = None
            if len(attributes) != len(values) or not all(map(operator.is_, attributes.values(), values)):
                found |= {
                    f"{path}.{name}": before.get(name)
                    for name, value in attributes.copy().items()
                    if value is not before.get(name) and _is_ours(value)
                }
        return found


def _settings():
    import torch
    from torch.optim import optimizer

    hooks = vars(torch.nn.modules.module) | vars(optimizer)
    return {
        **{name: len(value) for name, value in hooks.items() if name.startswith("_global") and isinstance(value, dict)},
        "Ctrl-C": signal.getsignal(signal.SIGINT),
        "tracers": (sys.gettrace(), sys.getprofile()),
        "streams": (sys.stdout, sys.stderr),
        "threads": [each for each in threading.enumerate() if each.name != "tqdm_monitor"],  # which torch.fx starts
        "warnings": list(warnings.filters),
        "logging": [(each.level, *each.handlers, *each.filters) for each in map(logging.getLogger, ("", "torch"))],
        "backends": (torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, torch.is_anomaly_enabled()),
    }


def take(folder):
    """On the CPU, since a GPU's libraries start threads of their own."""
    os.register_at_fork = _noting(os.register_at_fork)
    import onnxscript.optimizer  # noqa: F401  # what these imports change is not our doing
    import torch
    import torch._dynamo
    import torch.export._trace
    import torch.onnx._internal.exporter._compat

    from monai_trt import trt_compile, uncompile
    from monai_trt.process.generators import is_global_generator
    from tests.builder.moments import meanwhile
    from tests.helpers import check

    census, settings, report = Census(), _settings(), {}
    building = threading.get_ident()

    def changed():
        return sorted([*census.replaced(), *(name for name, now in _settings().items() if now != settings[name])])

    def during_a_build(model):
        places, replaced = Counter(), {}

        def look():
            frame, callers = sys._current_frames()[building], []
            while frame := frame.f_back:
                callers.append(frame.f_code)
            places[place := frozenset(each for each in callers if "monai_trt" in each.co_filename)] += 1
            if places[place] in (1, 2):
                replaced.update(census.replaced())

        with meanwhile(look):
            check(model, torch.randn(2, 4))
        # Two numbers are not ours to choose: of the packages that have said `from random import ...`, and of the
        # classes whose objects forward() reads, which here include those of `meanwhile`.
        return sorted(
            name
            for name, before in replaced.items()
            if name.startswith(("random.", "numpy.")) or not is_global_generator(before)
            if name.startswith("torch.") or not name.endswith(".__getattribute__")
        )

    fixed, ranged = (
        trt_compile(torch.nn.Sequential(torch.nn.Linear(4, 4)).eval(), f"{folder}/{name}", options)
        for name, options in {"fixed": {}, "ranged": {"dynamic_batchsize": [1, 2, 4]}}.items()
    )
    report["hooked"] = changed()
    report["fixed"], report["ranged"] = during_a_build(fixed), during_a_build(ranged)
    uncompile(fixed)
    report["one uncompiled"] = changed()
    uncompile(ranged)
    report["all uncompiled"] = changed()
    return report | {"fork handlers": [name for name in fork_handlers if name.startswith("monai_trt")]}
