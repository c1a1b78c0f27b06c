"""The user's code that a trace ran, and the variables outside the module that it could read."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import xxhash

from monai_trt.model.contents import Contents
from monai_trt.model.members import is_library

# torch's tracing runs these, and their caches make what runs differ from one trace to the next.
_MACHINERY = sys.stdlib_module_names | {"sympy", "mpmath", "typing_extensions", "optree", "einops"}


class Sources:
    """Digests are named "module" for a file, "module:name" for a global and ":path" for a closure's variable."""

    def __init__(self, contents: Contents) -> None:
        self._closures = contents.closures
        self._namespaces = dict(contents.namespaces)
        self._ran: dict[CodeType, str] = {}

    @contextmanager
    def recording(self) -> Iterator[set[str]]:
        """Gives the names that the recorded code mentions."""

        def on_call(frame: FrameType, *_: Any) -> None:
            name = frame.f_globals.get("__name__")
            if name not in ignored and frame.f_code not in self._ran:
                if _is_machinery(name):
                    ignored.add(name)
                elif _called_by_model(frame):
                    self._ran[frame.f_code] = str(name)
                    self._namespaces[str(name)] = frame.f_globals
                    mentioned.update(frame.f_code.co_names)

        ignored: set[str | None] = set()
        mentioned: set[str] = set()
        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield mentioned
        finally:
            sys.settrace(previous)

    def digests(self) -> dict[str, str]:
        names = {f":{path}" for path in self._closures}
        for code, module in self._ran.items():
            names.add(module)
            if "site-packages" not in code.co_filename:  # an installed package's globals are its caches
                names.update(self._globals(module, code.co_names))
        return {name: self._digest(name) for name in sorted(names)}

    def still(self, digests: dict[str, str]) -> dict[str, str]:
        """Those of `digests` that hold now."""
        return {name: digest for name, digest in digests.items() if self._digest(name) == digest}

    def _globals(self, module: str, names: tuple[str, ...], seen: tuple[str, ...] = ()) -> Iterator[str]:
        namespace = self._namespace(module)
        for name in names & namespace.keys():
            value = namespace[name]
            yield f"{module}:{name}"
            if isinstance(value, ModuleType) and not _is_machinery(value.__name__) and value.__name__ not in seen:
                self._namespaces[value.__name__] = vars(value)
                yield from self._globals(value.__name__, names, (*seen, module))  # as in `settings.SCALE`

    def _namespace(self, module: str) -> dict[str, Any]:
        return self._namespaces.get(module) or getattr(sys.modules.get(module), "__dict__", {})

    def _digest(self, source: str) -> str:
        module, _, name = source.partition(":")
        if name:
            return Contents((self._namespace(module) if module else self._closures).get(name)).digest()
        try:
            file = self._namespace(module).get("__file__") or getattr(importlib.util.find_spec(module), "origin", "")
            return xxhash.xxh3_128_hexdigest(Path(file).read_bytes())
        except (ImportError, OSError, TypeError, ValueError):  # a notebook, whose code is in the module's outline
            return ""


def _is_machinery(module: str | None) -> bool:
    if not module or module.startswith("namedtuple_"):  # code that Python generated
        return True
    return is_library(module) or module.partition(".")[0] in _MACHINERY


def _called_by_model(frame: FrameType) -> bool:
    """False for code that an import, a log handler or the garbage collector ran in the middle of the trace."""
    caller: FrameType | None = frame
    while caller is not None and not caller.f_globals.get("__name__", "").startswith("monai_trt.export"):
        if caller.f_code.co_name in ("<module>", "__del__") or caller.f_globals.get("__name__") in (
            "logging",
            "warnings",
        ):
            return False
        caller = caller.f_back
    return True
