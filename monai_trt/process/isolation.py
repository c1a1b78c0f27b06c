"""torch's tracers take the process for theirs. This confines what they patch and switch to the thread that traces."""

import builtins
import math
import operator
import random
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from traceback import StackSummary
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from monai_trt.process.locks import free_in_children
from monai_trt.process.patches import do_nothing, patched, patched_here, switched
from monai_trt.process.silence import is_debugging
from monai_trt.process.threads import module_of, stack
from monai_trt.torch_internals import COMPILER_PACKAGE, Internal, with_globals


@contextmanager
def isolated(has_symbols: bool) -> Iterator[None]:
    """Within it, this thread may trace and export without changing what other threads compute.

    `has_symbols` says whether a size or a float of the export is to stay variable.
    """
    with ExitStack() as patches:
        for internal, stand_in in _stand_ins(patches, has_symbols).items():
            if internal.exists():
                patches.enter_context(patched_here(*internal.place(), partial(stand_in, internal.get())))
        if has_symbols and Internal.FLOOR_DIVIDE.exists():  # torch 2.11 would fix whether each pooled size is even
            patches.enter_context(patched_here(*Internal.FLOOR_DIVIDE.place(), operator.floordiv))
        for module, name in (torch.random, "set_rng_state"), (torch.cuda, "set_rng_state"), (random, "setstate"):
            patches.enter_context(patched_here(module, name, partial(_unless_for_a_tracer, getattr(module, name))))
        # It would slow every backward(), and stop one that looks for NaN.
        patches.enter_context(patched_here(torch, "set_anomaly_enabled", do_nothing))
        yield


def compile_lock() -> AbstractContextManager[Any]:
    """The lock of torch.compile. Tracers must take turns, as each undoes and redoes the patches of the other."""
    free_in_children(lock := Internal.COMPILE_LOCK.get())
    return lock


@contextmanager
def uncompiled() -> Iterator[None]:
    """On this thread, what comes from torch.compile runs its own Python code. Other threads wait to compile."""
    with compile_lock(), patched_here(*Internal.COMPILER_FOR_STANCE.place(), do_nothing):
        yield


def _stand_ins(patches: ExitStack, has_symbols: bool) -> dict[Internal, Callable[..., Any]]:
    """Each takes torch's own function first, and then its arguments."""
    modes = type(Internal.PRE_DISPATCH_MODES.get()())() if Internal.PRE_DISPATCH_MODES.exists() else None

    def patch_method(original: Any, patcher: Any, owner: type, name: str, method: Any, *args: Any, **kw: Any) -> None:
        original(patcher, owner, name, patches.enter_context(switched(getattr(owner, name), method)), *args, **kw)

    return {
        Internal.FX_PATCH_METHOD: patch_method,  # of nn.Module, whose calls it would record from all threads
        Internal.FX_TRACE: _trace,
        Internal.PRE_DISPATCH_MODES: lambda _: modes,  # printing a tensor suspends them
        Internal.MARK_AS_EXPORTING: lambda _: as_if_exported(),
        # It would list the same thousand operators again for each namespace, after the trace has made any new ones.
        Internal.LIST_COMPOSITES: cache(lambda original: original()),
        Internal.MATCH_TRANSLATION: _ours_first,
        Internal.OVERRIDE_BUILTINS: _override_builtins if has_symbols else lambda _: nullcontext(),
        Internal.DISABLE_BACKENDS: _disable_backends,
        Internal.CHOOSE_CONVOLUTION: _without_guards,
        Internal.CHOOSE_CONVOLUTION_FORMAT: _unless_contiguous,
        Internal.MUTE_SET_RNG_STATE: lambda *_: nullcontext(),
        # Only the buffers of the outermost module are watched, and ours has none.
        Internal.WATCH_BUFFERS: lambda *_: RemovableHandle(OrderedDict()),
        # No plan keeps stack traces, and torch cannot make one of a file whose path is not UTF-8.
        Internal.STACK_TRACE: lambda *_: StackSummary(),
    }


def _ours_first(original: Any, node: Any, overloads: Any) -> Any:
    """torch 2.10 picks a translation by the names and types of its parameters, and would pass over ours."""
    return (overloads[0].onnx_function, "") if overloads[0].is_custom else original(node, overloads)


def as_if_exported() -> AbstractContextManager[None]:
    """Makes torch.compiler.is_compiling() true on this thread. Some networks can be exported only then."""
    return _raised_here(Internal.COMPILING_FLAG, Internal.EXPORTING_FLAG)


class _TrueHere(int):
    """False for all threads but one."""

    def __init__(self) -> None:
        self.here = threading.local()
        self.here.value = False

    def __bool__(self) -> bool:
        return getattr(self.here, "value", False)


@contextmanager
def _raised_here(*flags: Internal) -> Iterator[None]:
    value = _TrueHere()
    with ExitStack() as patches:
        patches.enter_context(patched(value.here, "value", True))
        for flag in filter(Internal.exists, flags):
            patches.enter_context(patched(*flag.place(), value))
        yield


def _trace(original: Any, *args: Any, **kwargs: Any) -> Any:
    """While fx's flag is up, a function from torch.compile refuses to run."""
    try:
        with _raised_here(Internal.FX_TRACING_FLAG):
            return with_globals(original)(*args, **kwargs)
    except Exception as error:
        if not is_debugging():
            vars(error).pop("partial_fx_graph", None)  # which the export would print
        raise


@contextmanager
def _override_builtins(original: Any) -> Iterator[None]:
    """The export has its own min, max and math.pow, under which a variable size or float stays variable.

    Elsewhere they give other results or fail. So it sets them in copies of the modules, and only this thread gets them.
    """
    copies = {module: SimpleNamespace(**vars(module)) for module in (builtins, math)}
    override = with_globals(original, **{module.__name__: twin for module, twin in copies.items()})
    with contextmanager(override)(), ExitStack() as patches:
        for module, twin in copies.items():
            for name, value in vars(twin).items():
                if callable(value) and value is not vars(module)[name]:
                    patches.enter_context(patched_here(module, name, value))
        yield


@contextmanager
def _disable_backends(_: Any) -> Iterator[None]:
    """Only the recurrent layers would put cuDNN's or oneDNN's operators into a graph, and they ask from Python."""
    with (
        patched_here(*Internal.USES_CUDNN.place(), lambda: False),
        patched_here(*Internal.USES_ONEDNN.place(), lambda: False),
    ):
        yield


def _without_guards(choose: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """torch picks a library for a convolution by its sizes, such as a batch above 1. The graph holds for any size."""
    environment = getattr(getattr(input, "fake_mode", None), "shape_env", None)
    with environment.suppress_guards() if environment else nullcontext():
        return choose(input, *args, **kwargs)


def _unless_contiguous(choose: Any, *args: Any, **kwargs: Any) -> Any:
    """The result is contiguous already. Asking for that again would record whether it is a single voxel."""
    chosen = _without_guards(choose, *args, **kwargs)
    return None if chosen == torch.contiguous_format else chosen


def _unless_for_a_tracer(set_state: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """A tracer draws nothing, so all that it would undo by restoring a generator is the draws of other threads."""
    caller = next(name for name in map(module_of, stack(sys._getframe(1))) if name != switched.__module__)
    if not caller.startswith(COMPILER_PACKAGE):
        set_state(*args, **kwargs)
