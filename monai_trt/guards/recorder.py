"""Records what a run of forward() reads on this thread, wherever its code is installed.

- Attributes: the class of each object within reach reports them, so a read by C code or a computed name counts too.
- Globals, closures and imports: a trace function sees the lines that run.
- torch's settings, clocks and files: a profile function sees the calls of C functions.
"""

import builtins
import importlib
import io
import logging
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from functools import cache, partial
from multiprocessing.pool import ApplyResult
from types import CodeType, FrameType, ModuleType, WrapperDescriptorType
from typing import Any

import torch
from torch import nn

from monai_trt.guards.bytecode import ATTRIBUTE_LOADS, Use, listing_of
from monai_trt.guards.components import SCALARS, components_of
from monai_trt.guards.contents import Reachable
from monai_trt.guards.logged import is_only_logged
from monai_trt.model.members import is_library
from monai_trt.plan.reads import (
    CLASSES,
    ENVIRONMENT,
    EXPORTING,
    FILES,
    GRAD_MODE,
    LOGGERS,
    STRIDES,
    Chain,
    Reads,
    Wanted,
    closures_of,
    instances_of,
    tree_of,
)
from monai_trt.process import interrupts
from monai_trt.process.patches import patched, patched_here
from monai_trt.process.threads import module_of, stack
from monai_trt.process.tracing import around_collections, handles_a_signal, untraced
from monai_trt.torch_internals import HigherOrderOperator, setting_of


class _Role(Enum):
    """What a Python module's code is to the model."""

    MODEL = auto()  # the user's, MONAI's and any package's code
    LAYER = auto()  # torch's layers. Their variables count, but torch's settings only choose between equal paths
    LIBRARY = auto()  # it acts on its caller's behalf
    MACHINERY = auto()  # it acts on its own
    SERVICE = auto()  # nothing that runs beneath it counts


_FOLLOWED = (_Role.MODEL, _Role.LAYER)
_COLLECTION = object()
_LAYERS = re.compile(r"(monai|torch\.(nn|ao|functional|backends)|einops\.layers|monai_trt\.export\.adapters)\b")
_MACHINERY = re.compile(r"monai_trt|einops|torch\.(_|nn|amp|autograd|fx|jit|overrides|utils)")
_SERVICES = re.compile(r"(importlib|logging|warnings|sympy|torch\._dynamo\.convert_frame)\b")
_SERVICE_METHODS = ("__del__", "__torch_dispatch__")
_ENVIRONMENT_READERS = {getattr(type(os.environ), name).__code__ for name in ("__getitem__", "__iter__", "__len__")}
_LEVEL_READERS = {logging.Logger.isEnabledFor.__code__, logging.Logger.getEffectiveLevel.__code__}
_WAITING = {Future.result.__code__, threading.Thread.join.__code__, ApplyResult.get.__code__}
_ALL_ATTRIBUTES = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")
_LOOKING_UP = ("torch.", "functools", "monai_trt.model", "monai_trt.export", "monai_trt.torch_")  # one name in a dict
_LEAVES = (*SCALARS, torch.Tensor)

_COMPUTING = sys.stdlib_module_names | {"torch", "numpy", "scipy"}  # any other C code may do anything
_OUTSIDE = {"time", "posix", "nt", "io", "_io", "_socket", "_ssl", "select", "_sqlite3", "mmap", "_queue", "resource"}
_HARMLESS = re.compile("__.*|sleep|fspath|getpid|getcwd|cpu_count|putenv|unsetenv|write|flush|isatty|close|put")
_ASKING_OUTSIDE = ("now", "utcnow", "today", "input", "fromfile", "get_ident")
_SELF_CONTAINED = ("dataclasses", "reprlib", "threading")  # they ask for the thread or the time only to do their job
_FINDING_MODULES = ("modules", "import_module", "__import__", "getmodule")
_BUILTINS = {name for name, value in vars(builtins).items() if getattr(value, "__module__", None) in ("builtins", "io")}
_ASKING_GRAD = (GRAD_MODE, "requires_grad", "grad_fn")
_ASKING_EXPORT = ("is_compiling", "is_exporting", "is_in_onnx_export", "is_fx_tracing", "is_fake")
_ASKING_STRIDES = ("stride", "is_contiguous", "as_strided")

_opened: dict[str, set[str]] = defaultdict(set)  # by Python module. Its later builds find its caches full


class Recorder:
    """Call it for a context in which forward() runs. It gathers the reads of all such runs."""

    def __init__(self, module: nn.Module) -> None:
        self.chains: dict[Chain, bool] = {}  # and whether all that was done with it is bookkeeping
        self.settings: set[str] = set()
        self.reachable = Reachable()
        self.outside: str | None = None  # a function by which the last close look saw the world being asked
        self._module, self._modules = module, set[str]()
        self._seen: dict[Any, Any] = {}  # the instructions, lines and values so far, with what is known of each
        self._ordinary: dict[int, CodeType] = {}  # by id, as in `_seen`, since to hash code takes long
        self._patches = ExitStack()
        self._instrumented: set[type] = set()
        self._finds_modules = False
        self._thread: int | None = None
        self._service: object = None  # a frame or a garbage collection. While it runs, nothing counts

        first = Reachable()
        first.meet(module)  # a trace runs a replica, whose objects have the same classes
        self.reachable.classes |= first.classes

    def reads(self) -> Reads:
        """Returns all that was read so far."""
        owners = {chain[0] for chain in self.chains}
        files = {(FILES, file) for module, files in _opened.items() if module in owners for file in files}
        return Reads(frozenset({*self.chains, *files}), frozenset(self._modules), frozenset(self.settings))

    @contextmanager
    def __call__(self) -> Iterator["Recorder"]:
        previous, self._instrumented = sys.gettrace(), set()
        with self._patches:
            for owner in builtins, io:
                self._patches.enter_context(patched_here(owner, "open", partial(self._open, owner.open)))
            self._patches.enter_context(around_collections(self._before_collection, self._after_collection))
            self._instrument(nn.Module)
            self._instrument_new()
            self._instrument_modules()
            try:
                self._thread, self._service = threading.get_ident(), None
                sys.settrace(self._on_call)
                yield self
            finally:
                sys.settrace(previous)
                self._thread = None

    @contextmanager
    def closely(self) -> Iterator["Recorder"]:
        """Records the calls of C functions too, which would slow a trace down by half."""
        self.outside, previous = None, sys.getprofile()
        self.reachable.meet(self._module)
        with self():
            try:
                sys.setprofile(self._on_c_call)
                yield self
            finally:
                getattr(previous, "enable", partial(sys.setprofile, previous))()  # cProfile's is no function

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """A file that is read only once fills a cache, which is empty when a later process looks for a plan."""
        caller = sys._getframe(2)
        if not self._service and _is_for_model(caller):
            self.outside = "io.open()"
            if "r" in mode and isinstance(file, str | os.PathLike):
                reader = next(name for name in map(module_of, stack(caller)) if _role_of(name) is _Role.MODEL)
                _opened[reader].add(os.fsdecode(file))
        return original(file, mode, *args, **kwargs)

    def _instrument_new(self) -> None:
        for kind in self.reachable.classes - self._instrumented:
            self._instrumented.add(kind)
            self._instrument(kind)

    def _instrument_modules(self) -> None:
        """A Python module that is found by its name lies in no variable, so it must report its own."""

        class Reporting(ModuleType):
            def __getattribute__(module, name: str) -> Any:
                frame, namespace = sys._getframe(1), super().__getattribute__("__dict__")
                is_recorded = not self._service and self._thread == threading.get_ident() and _is_for_model(frame)
                if is_recorded and (name == "__dict__" or not name.startswith("__")):
                    uses = listing_of(frame.f_code).uses_of_attribute(frame.f_lasti, name)
                    uses = {Use()} if name == "__dict__" else {use.after(name) for use in uses}
                    self._meet(frame, self._note_variables, namespace, uses)
                return super().__getattribute__(name)

        for name, module in list(sys.modules.items()) if self._finds_modules else ():
            if type(module) is ModuleType and not is_library(name):
                self._patches.callback(setattr, module, "__class__", ModuleType)
                module.__class__ = Reporting

    def _instrument(self, kind: type) -> None:
        """Has a class's objects report the attributes that are read. If they cannot, all attributes count."""
        original: Any = kind.__getattribute__
        if getattr(original, "recorder", None) is self:
            return

        def report(owner: Any, name: str) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return super(kind, owner).__getattribute__(name)  # type: ignore[arg-type]  # which it can trace
            if self._service or self._thread != threading.get_ident():
                return original(owner, name)
            frame = sys._getframe(1)
            if name in _ALL_ATTRIBUTES:
                if not module_of(frame).startswith(_LOOKING_UP):
                    self._note((instances_of(type(owner)),))
                    self._meet(frame, lambda: self.reachable.meet(components_of(owner)))
                return original(owner, name)
            wanted, value = self._on_attribute(type(owner), name, frame), original(owner, name)
            if not isinstance(value, _LEAVES) and (key := (id(value), id(wanted))) not in self._seen:
                self._seen[key] = value, wanted
                self._meet(frame, self.reachable.meet, value, wanted)
            return value

        report.recorder = self  # type: ignore[attr-defined]
        with suppress(AttributeError, TypeError):
            if isinstance(original, WrapperDescriptorType):
                return self._patches.enter_context(patched(kind, "__getattribute__", report))
        self._note((instances_of(kind),))

    def _on_attribute(self, kind: type, name: str, frame: FrameType) -> Wanted:
        key = kind, name, id(frame.f_code), frame.f_lasti
        if key not in self._seen:
            self._seen[key], self._seen[id(frame.f_code)] = None, frame.f_code
            self._meet(frame, lambda: self._seen.update({key: self._note_attribute(kind, name, frame)}))
        return self._seen[key]

    def _note_attribute(self, kind: type, name: str, frame: FrameType) -> Wanted:
        listing = listing_of(frame.f_code)
        if (index := listing.load_of(frame.f_lasti, name)) is not None and is_only_logged(frame, index):
            return None
        uses = listing.uses_of_attribute(frame.f_lasti, name)
        self._note_uses((CLASSES, name), uses)
        return self._note_uses((instances_of(kind), name), uses)

    def _meet(self, frame: FrameType, look: Callable[..., None], *args: Any) -> None:
        """Runs our own code in the middle of the model's, and has the objects that it finds report from now on."""
        self._service = frame
        try:
            untraced(look, *args)
            if len(self.reachable.classes) > len(self._instrumented):
                self._instrument_new()
        finally:
            self._service = None

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if self._service:
            return None
        role = _role_of(frame.f_globals.get("__name__"))
        if (id(frame.f_code) not in self._ordinary and self._note_call(frame)) or role is _Role.SERVICE:
            self._service, frame.f_trace_lines = frame, False
            return self._in_service
        if role not in _FOLLOWED:
            return None
        interrupts.deliver()  # whose own way to find a safe point needs the profile function
        return self._on_line

    def _note_call(self, frame: FrameType) -> bool:
        """Notes a call of a function that tells about the process. Returns whether nothing beneath it counts."""
        code = frame.f_code
        if code in _LEVEL_READERS:
            if _is_for_model(frame.f_back):
                self._note((LOGGERS, frame.f_locals["self"].name))
        elif code.co_name in _ASKING_EXPORT:
            if _is_for_model(frame.f_back):
                self.settings.add(EXPORTING)
        elif code in _WAITING:
            if _is_for_model(frame.f_back):  # what that thread has read is not recorded
                self.outside = f"{code.co_qualname}()"
        elif code in _ENVIRONMENT_READERS:
            if _is_for_model(frame):
                self._note((ENVIRONMENT, frame.f_locals["key"]) if code.co_argcount == 2 else (ENVIRONMENT,))
        elif code.co_name in _SERVICE_METHODS:
            return not _runs_branches(frame)
        elif handles_a_signal(frame):
            return True
        else:
            self._ordinary[id(code)] = code
        return False

    def _before_collection(self) -> None:
        if not self._service and self._thread == threading.get_ident():
            self._service = _COLLECTION

    def _after_collection(self) -> None:
        if self._service is _COLLECTION:
            self._service = None

    def _in_service(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._service = None
        return self._in_service

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        key = id(frame.f_code), frame.f_lineno, id(frame.f_globals)
        if event == "line" and key not in self._seen:
            self._seen[key] = frame.f_code, frame.f_globals
            self._meet(frame, self._note_line, frame)
        return self._on_line

    def _note_line(self, frame: FrameType) -> None:
        module, listing = module_of(frame), listing_of(frame.f_code)
        for index in listing.by_line.get(frame.f_lineno, ()):
            kind, name = listing.instructions[index].opname, listing.instructions[index].argval
            if kind in (*ATTRIBUTE_LOADS, "LOAD_GLOBAL") and name in _ASKING_GRAD and not module.startswith("torch."):
                self.settings.add(GRAD_MODE)  # at once, since the trace must then run in the caller's mode
            if not self._finds_modules and kind in (*ATTRIBUTE_LOADS, "LOAD_GLOBAL") and name in _FINDING_MODULES:
                self._finds_modules = name != "modules" or listing.instructions[index - 1].argval == "sys"
                self._instrument_modules()
            if kind in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF") and is_only_logged(frame, index):
                continue
            if kind in ATTRIBUTE_LOADS:
                self._note_uses((CLASSES, name), listing.uses(index))
            elif kind in ("LOAD_GLOBAL", "LOAD_NAME"):
                uses = [use.after(name) for use in listing.uses(index)]
                if name not in frame.f_globals and name not in _BUILTINS:  # a program has put it there
                    self._note_variables(frame.f_builtins, uses)
                self._note_variables(frame.f_globals, [Use()] if name == "globals" else uses)
            elif kind == "LOAD_DEREF" and name in frame.f_code.co_freevars:
                self._note_uses((closures_of(module), name), listing.uses(index))
            elif kind == "IMPORT_NAME":
                level, items = (each.argval for each in listing.instructions[index - 2 : index])
                with suppress(ImportError):  # which the line itself is about to meet
                    imported = importlib.import_module("." * level + name, frame.f_globals.get("__package__"))
                    uses = [Use((item,)) for item in items or ()] or list(listing.uses(index))
                    is_plain = items or "." not in name
                    self._note_variables(vars(imported), uses if is_plain else [Use()] * (not is_library(name)))

    def _note_variables(self, namespace: dict[str, Any], uses: Collection[Use]) -> None:
        module = str(namespace.get("__name__"))
        if getattr(sys.modules.get(module), "__dict__", None) is namespace:
            self._modules.add(module)
        self.reachable.meet_variables(namespace, self._note_uses((module,), uses))

    def _note_uses(self, start: Chain, uses: Collection[Use]) -> Wanted:
        for use in uses:
            self._note((*start, *use.steps), use.is_bookkeeping)
        return tree_of(use.steps for use in uses)

    def _note(self, chain: Chain, is_bookkeeping: bool = False) -> None:
        self.chains[chain] = self.chains.get(chain, True) and is_bookkeeping

    def _on_c_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self._service or not _is_for_model(frame) or module_of(frame) in _SELF_CONTAINED:
            return
        package, name = _package_of(function), function.__name__
        if package == "torch" and name in _ASKING_STRIDES:
            self.settings.add(STRIDES)
        elif package == "torch" and setting_of(name) is not None:
            self.settings.add(name)
        elif (
            package not in _COMPUTING
            or name in _ASKING_OUTSIDE
            or (package in _OUTSIDE and not _HARMLESS.fullmatch(name))
        ):
            self.outside = f"{package}.{name}()"


@cache
def _role_of(module: str | None) -> _Role:
    if module is None or not is_library(module):
        return _Role.MODEL
    if module != nn.Module.__module__ and _LAYERS.match(module):
        return _Role.LAYER if module.startswith("torch.") else _Role.MODEL
    return _Role.SERVICE if _SERVICES.match(module) else _Role.MACHINERY if _MACHINERY.match(module) else _Role.LIBRARY


def _runs_branches(frame: FrameType) -> bool:
    """Whether a frame dispatches an operator such as torch.cond, which calls the model's own functions."""
    return any(isinstance(value, HigherOrderOperator) for value in frame.f_locals.values())


def _is_for_model(frame: FrameType | None) -> bool:
    """Whether the model runs here, or has called the function of a library that does."""
    while frame and (
        _role_of(module := frame.f_globals.get("__name__")) is _Role.LIBRARY or "torch.backends" in str(module)
    ):
        frame = frame.f_back
    return frame is not None and _role_of(frame.f_globals.get("__name__")) is _Role.MODEL


def _package_of(function: Any) -> str:
    """Returns the top-level package of a C function or method."""
    owner, module = function.__self__, function.__module__
    if module is None and not isinstance(owner, ModuleType):
        bases = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
        module = next((base.__module__ for base in reversed(bases) if function.__name__ in vars(base)), None)
    return (module or "builtins").partition(".")[0]
