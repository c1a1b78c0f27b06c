"""What a trace depended on outside the module: the user's files and variables, and the functions of libraries.

A source is named "module" for a file, "module:name" for a global and ":path" for a closure's variable.
"""

import dis
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from monai_trt.cache.recording import Recording, is_machinery
from monai_trt.model.contents import Contents
from monai_trt.model.members import is_library
from monai_trt.model.reads import Reads
from monai_trt.model.watch import Watch

Namespaces = dict[str, dict[str, Any]]


class Sources:
    def __init__(self, contents: Contents, namespaces: Namespaces) -> None:
        """`namespaces` keeps those that traces ran in, since not all are found by their names."""
        self._contents, self._namespaces = contents, namespaces

    def used_by(self, recording: Recording) -> list[str]:
        self._namespaces.update(recording.namespaces)
        sources = {"torch:Tensor", *(f":{path}" for path in self._contents.closures)}
        for code, module in recording.ran.items():
            sources.update(() if is_machinery(module) else (module,), self._used_by(code, module))
        return sorted(sources)

    def digests(self, sources: list[str]) -> dict[str, str]:
        return {source: self._digest(source) for source in sources}

    def changed(self, digests: dict[str, str]) -> list[str]:
        return [source for source, digest in digests.items() if self.counts(source) and self._digest(source) != digest]

    def counts(self, source: str) -> bool:
        """Nobody has patched a library's module that is not even imported."""
        return not is_library(module := source.partition(":")[0]) or module in sys.modules

    def variable(self, source: str, watch: Watch | None = None) -> Contents:
        module, _, name = source.partition(":")
        if module:
            if watch:
                watch.entries(self._namespace(module), [name])
            value = self._namespace(module).get(name)
        else:
            if (cell := self._contents.closures.get(name)) and watch:
                watch.references(cell)
            value = cell and cell.cell_contents
        return Contents(_own_name(value) or value, Reads(self._contents.reads.names), watch)

    def _used_by(self, code: CodeType, module: str) -> Iterator[str]:
        is_installed = is_machinery(module) or "site-packages" in code.co_filename
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield from self._globals(module, {step.argval}, code, is_installed, ())
            elif step.opname == "IMPORT_NAME" and not is_machinery(module):
                yield from self._globals(step.argval, set(code.co_names), code, is_machinery(step.argval), ())

    def _globals(
        self, module: str, names: set[str], code: CodeType, is_installed: bool, seen: tuple[str, ...]
    ) -> Iterator[str]:
        """An installed package's globals are its caches, so only its functions count."""
        if module in seen or module.startswith("torch._") or (is_machinery(module) and not is_library(module)):
            return
        namespace = self._namespace(module)
        for name in names & namespace.keys():
            if not isinstance(value := namespace[name], ModuleType):
                if not is_installed or (callable(value) and not isinstance(value, type)):
                    yield f"{module}:{name}"
                continue
            if not is_installed:
                yield f"{module}:{name}"
            if not is_machinery(inner := value.__name__):
                self._namespaces[inner] = vars(value)
            is_package = is_machinery(inner) or "site-packages" in (vars(value).get("__file__") or "")
            yield from self._globals(inner, set(code.co_names), code, is_package, (*seen, module))  # `settings.SCALE`

    def _namespace(self, module: str) -> dict[str, Any]:
        known = self._contents.namespaces.get(module) or self._namespaces.get(module)
        return known or getattr(sys.modules.get(module), "__dict__", {})

    def _digest(self, source: str) -> str:
        if is_variable(source):
            return self.variable(source).digest()
        try:
            file = self._namespace(source).get("__file__") or getattr(importlib.util.find_spec(source), "origin", "")
            return xxhash.xxh3_128_hexdigest(Path(file).read_bytes())
        except (ImportError, OSError, TypeError, ValueError):  # a notebook, whose code is in the module's outline
            return ""


def is_variable(source: str) -> bool:
    return ":" in source


def _own_name(value: Any) -> str | None:
    """Of a library's own function, which torch may wrap when more of it is imported."""
    if isinstance(value, FunctionType) and is_library(value.__globals__.get("__name__")):
        wrapped = getattr(value, "__wrapped__", None)
        return _own_name(wrapped) if wrapped else f"{value.__module__}.{value.__qualname__}.{value.__name__}"
    return f"{value.__module__}.{value.__qualname__}" if isinstance(value, BuiltinFunctionType) else None
