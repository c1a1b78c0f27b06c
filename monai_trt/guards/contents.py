"""One walk from a module to all that its forward() has read, or to all that it holds."""

import logging
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from monai.data import MetaTensor
from torch import nn

from monai_trt.guards import components as kinds
from monai_trt.guards.checksums import hash_of
from monai_trt.guards.components import ABSENT, SCALARS
from monai_trt.guards.watch import Watch
from monai_trt.model.members import CONTAINERS, MAX_DEPTH, Members, is_helper, is_library, public_attributes
from monai_trt.model.scripted import TorchScript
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
)
from monai_trt.process.generators import GENERATOR_MODULES, is_global_generator
from monai_trt.torch_internals import BUFFERS, COMPILED_CALL, REGISTRIES, setting_of

Held = dict[Any, tuple[Any, Any]]  # values with their components by their ids, and namespaces with one variable each

MODEL, FILLED = "the model", "<filled>"  # two of the sources; each other one is a variable or a setting
_BOOKKEEPING = vars(nn.Module()).keys() - set(REGISTRIES) | {COMPILED_CALL}
_ALWAYS: dict[str, Wanted] = dict.fromkeys(("forward", *REGISTRIES))
_AS_A_CLASS: dict[str, Wanted] = {}  # of an object, and so read only by name


class Place(NamedTuple):
    """Where the walk has met a value."""

    path: str  # from the root, or from the name of a Python module
    source: str = MODEL
    attribute: str | None = None  # the path of the plain attribute in which it lies
    chain: Chain = ()  # from the nearest owner
    depth: int = 0  # helper objects since the nearest module


class Contents:
    """An outline of a value, which holds no address, path or device index, and a watch on all that it came from."""

    def __init__(
        self, root: Any, reads: Reads | None = None, earlier: Held | None = None, unwatched: Iterable[str] = ()
    ) -> None:
        """Without `reads`, it follows all attributes, to a limited depth, and no variables.

        The values in `earlier` are seen as they were then. The unread attributes in `unwatched` may change.
        """
        self.root, self.reads, self.watch, self.unwatched = root, reads, Watch(), frozenset(unwatched)
        self.outline: dict[str, str] = {}
        self.places: dict[str, Place] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.unread: dict[str, Any] = {}  # the attributes and items beside those that were read
        self.caches: dict[str, Any] = {}  # the results of cached functions, and what a first call has filled
        self.modules: list[nn.Module] = []
        self.held: Held = {}
        self._earlier, self._wanted = earlier or {}, reads.wanted if reads else {}
        self._written = reads.written if reads else frozenset()
        self._skipped: dict[str, set[str]] = defaultdict(set)  # the labels that are not watched, by their holder's path
        for holder, _, label in (path.rpartition(".") for path in (*self.unwatched, *self._written)):
            self._skipped[holder].add(label)
        self._seen: dict[Any, tuple[str, Any, Wanted]] = {}
        self._always: dict[str, dict[str, Wanted]] = {}
        self._children = set(map(id, root.modules() if isinstance(root, nn.Module) else ()))  # whose modes a call holds
        self._has_iterators = False  # which differ in each walk
        self._pending: list[tuple[Any, Wanted, Place]] = []

        self._walk(root, None, Place(""))
        if reads and reads.chains:
            self._visit_process(reads)

    def digests(self, hash_of: Callable[[torch.Tensor], Any] = hash_of) -> dict[str, str]:
        """Returns a digest for each source: the model, each variable or setting outside it, and FILLED."""
        lines: dict[str, list[Any]] = {}
        for path, text in self.outline.items():
            tensor = self.tensors.get(path)
            lines.setdefault(self.places[path].source, []).append((path, text, tensor is None or hash_of(tensor)))
        return {source: xxhash.xxh3_128_hexdigest(ascii(each).encode()) for source, each in lines.items()}

    def counted(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Returns these tensors without those that forward() has not read."""
        unread = set(map(id, self.unread.values())) - set(map(id, self.tensors.values()))
        return [tensor for tensor in tensors if id(tensor) not in unread]

    def is_current(self) -> bool:
        """Whether a new walk would find the same. It never is once a file counts, since files are not watched."""
        described = map(self._described, self.tensors.values())
        is_same = all(map(str.endswith, map(self.outline.get, self.tensors), described))  # type: ignore[arg-type]
        return is_same and FILES not in self._wanted and self.watch.is_current()

    def renewed(self) -> "Contents":
        """Returns the contents as they are now. It walks again only if something has changed."""
        return self if self.is_current() else Contents(self.root, self.reads, unwatched=self.unwatched)

    def as_in(self, earlier: Held) -> "Contents":
        """Returns the contents with the values in `earlier` as they were then."""
        common = self.held.keys() & earlier.keys()
        if not self._has_iterators and all(kinds.are_alike(self.held[key][1], earlier[key][1]) for key in common):
            return self
        return Contents(self.root, self.reads, earlier, self.unwatched)

    def changed_in(self, later: "Contents") -> list[Place]:
        """Returns the places at which the outlines differ, or a tensor has been replaced."""
        places = self.places | later.places
        return [
            places[path]
            for path in self.outline | later.outline
            if self.outline.get(path) != later.outline.get(path)
            or self.tensors.get(path) is not later.tensors.get(path)
        ]

    @cached_property
    def members(self) -> dict[int, Members]:
        """The members of the containers and objects as they were, by their ids, for a replica."""
        return {
            key: components.members
            for key, (_, components) in self.held.items()
            if type(key) is int and components.members
        }

    def path_of(self, owner: Any, attribute: str) -> str:
        """Returns the path of an attribute of an object that the walk has met."""
        return f"{self._seen[id(owner)][0]}.{attribute}"

    def _visit_process(self, reads: Reads) -> None:
        """The sources that lie outside the root."""
        for name in sorted(reads.modules):
            self.watch.reading(sys.modules.get, name)
            if name in self._wanted and (module := sys.modules.get(name)) is not None:
                self._visit_globals(vars(module), name, name)
                self._walk()
        self._walk(torch.Tensor, _AS_A_CLASS, Place("torch.Tensor", "torch.Tensor"))
        readings: dict[str, Any] = {
            f"torch.{name}()": (setting_of, name) for name in sorted(reads.settings - {STRIDES, EXPORTING})
        }
        names = self._wanted.get(ENVIRONMENT, {})
        readings |= {f"${name}": (os.environ.get, name) for name in sorted(names or ())}
        readings |= {ENVIRONMENT: (repr, os.environ)} if names is None else {}
        for source, (function, argument) in readings.items():
            self.watch.reading(function, argument)
            self._walk(function(argument), None, Place(source, source))
        for file in sorted(self._wanted.get(FILES) or ()):  # not watched, since forward() does not read it again
            self._walk(kinds.state_of_file(file), None, Place(f"{FILES} {file}", f"{FILES} {file}"))
        for name in sorted(self._wanted.get(LOGGERS) or ()):  # they seldom decide a result, so they are in no key
            level = logging.getLogger(name).getEffectiveLevel
            self.watch.reading(level)
            self._walk(level(), None, Place(f"{LOGGERS}.{name}", FILLED))

    def _walk(self, *start: Any) -> None:
        """Depth first, and at any depth."""
        self._pending += [start] if start else []
        while self._pending:
            value, wanted, place = self._pending.pop()
            first = len(self._pending)
            self._visit(value, wanted, place)
            self._pending[first:] = reversed(self._pending[first:])

    def _visit(self, value: Any, wanted: Wanted, place: Place) -> None:
        if self.reads and place.path in self.reads.filled:
            if place.source != FILLED:
                self.caches[place.path] = value
            place = place._replace(source=FILLED)
        path, value = place.path, kinds.unwrapped(value)
        self.places[path] = place
        if isinstance(value, SCALARS):
            return self._visit_scalar(value, place)
        if (name := kinds.name_of(value)) is not None:
            self.outline[path] = name
            return
        wanted = _narrowed(value, wanted)
        key = id(value) if wanted is None else (id(value), id(wanted))
        if key in self._seen and not isinstance(value, tuple | frozenset):
            self.outline[path] = f"same as {self._seen[key][0]}"
            return
        self._seen[key] = path, value, wanted  # holding them keeps their ids from being used again
        self.outline[path] = type(value).__qualname__
        if isinstance(value, torch.Tensor):
            self._visit_tensor(value, place)
        elif isinstance(value, ModuleType):
            self.outline[path] = value.__name__
            if self.reads and (wanted is not None or not is_library(value.__name__)):
                self._visit_variables(vars(value), wanted, place, value)
        elif isinstance(value, Iterator) and self.reads and not is_helper(value):
            self.outline[path], self._has_iterators = kinds.position_of_iterator(), True
        else:
            self._visit_components(value, wanted, place)

    def _visit_scalar(self, value: Any, place: Place) -> None:
        """A few can change: a row of a NumPy table, and the attributes of a program's own, as of an enum's member."""
        self.outline[place.path] = repr(value)
        if isinstance(value, np.void):
            self.watch.reading(value.tobytes)
        elif hasattr(value, "__dict__") and not is_library(type(value).__module__) and id(value) not in self._seen:
            self._seen[id(value)] = place.path, value, None
            self.watch.references(vars(value))
            for name, item in list(vars(value).items()):
                if name == "_value_" or not name.endswith("_"):
                    self._add(item, None, _inner(place, name))

    def _visit_tensor(self, tensor: torch.Tensor, place: Place) -> None:
        path = place.path
        self.tensors[path] = tensor
        if self.reads and GRAD_MODE in self.reads.settings:
            self.watch.reading(getattr, tensor, "requires_grad")
        self.outline[path] += self._described(tensor)
        if self.reads and type(tensor) in (torch.Tensor, nn.Parameter, MetaTensor):
            self.watch.references(vars(tensor))
            attributes = public_attributes(tensor) | ({"meta": tensor.meta} if isinstance(tensor, MetaTensor) else {})
            if "grad" in (self._wanted.get(CLASSES) or ()) and tensor.is_leaf:
                self.watch.reading(getattr, tensor, "grad")
                attributes["grad"] = tensor.grad
            for name, item in attributes.items():
                self._add(item, None, _inner(place, name))

    def _described(self, tensor: torch.Tensor) -> str:
        """All that counts of a tensor but its values and attributes."""
        if nn.parameter.is_lazy(tensor):
            return ""
        settings = self.reads.settings if self.reads else ()
        text = f" {tensor.dtype} {list(tensor.shape)} {tensor.device.type}"
        text += f" {tensor.requires_grad}" if GRAD_MODE in settings else ""
        return text + (f" {tensor.stride()}" if STRIDES in settings else "")

    def _visit_components(self, value: Any, wanted: Wanted, place: Place) -> None:
        path, is_object = place.path, is_helper(value)
        if is_object:
            place = place._replace(depth=0 if isinstance(value, nn.Module) else place.depth + 1)
            if self.reads is None and place.depth > MAX_DEPTH:
                return
        skipped = self._skipped.get(path, set())
        kinds.watch_components(self.watch, value, skipped)
        components = self._held(value, id(value), kinds.components_of, value, value is self.root)
        owner, read = self._read_components(value, components, wanted)
        for label in read.keys() - components.keys() if skipped else ():
            mapping, key = (value, label[1:-1]) if label[0] == "[" else (getattr(value, "__dict__", {}), label)
            self.watch.reading(mapping.get, key, ABSENT)
        if isinstance(value, nn.Module):
            self.modules.append(value)
            ignored = _BOOKKEEPING if id(value) in self._children else _BOOKKEEPING - {"training"}
            components = {name: component for name, component in components.items() if name not in ignored}
        if isinstance(value, CONTAINERS) and wanted is None:
            self.outline[path] += f" {[label for label in components if label[0] == '[']}"
        if (owner or wanted) and not (isinstance(value, type) and is_library(value.__module__)):
            labels = [label for label in components if label not in read and f"{path}.{label}" not in self._written]
            self.unread |= {f"{path}.{label}": components[label] for label in labels if label not in skipped}
            self.unread[f"{path}.*"] = " ".join(labels)

        for label, component in components.items():
            if label in read:
                is_item = label[0] == "["
                inner = _inner(place, label, None if is_item else owner, is_object and not is_item)
                if label == kinds.CACHE:
                    self.caches[inner.path] = component
                    if not (self.reads and kinds.may_hold_a_file(value)):
                        inner, component = inner._replace(source=FILLED), component if self.reads else None
                self._add(component, read[label], inner)
        if components.get(kinds.STATE, 0) is None and self.reads:  # so another in its place is compared with PyTorch
            self._add(id(value), None, _inner(place, "<identity>")._replace(source=FILLED))
        self._visit_code(value, wanted, place)

    def _read_components(
        self, value: Any, components: dict[str, Any], wanted: Wanted
    ) -> tuple[str | None, dict[str, Wanted]]:
        """The labels of the components that count, each with what was read of it, and the owner that has them."""
        if isinstance(value, type):
            named = (self._wanted.get(CLASSES) or {}) | _ALWAYS
            is_whole = wanted is None and not is_library(value.__module__)
            whole = [
                name
                for name, component in components.items()
                if name[-2:] == "__" or (is_whole and not _is_method(component))
            ]
            read = {name: named[name] for name in components.keys() & named.keys()} | dict.fromkeys(whole)
            return CLASSES, read if self.reads else {}
        if self.reads and can_report(value):
            owner = instances_of(type(value))
            attributes = self._wanted.get(owner, {})
            items = dict.fromkeys(label for label in components if attributes is None or not _is_attribute(label))
            return owner, (attributes or {}) | items | (self._of_modules(owner) if isinstance(value, nn.Module) else {})
        return None, wanted or dict.fromkeys(components)

    def _of_modules(self, owner: str) -> dict[str, Wanted]:
        """What counts of any module. A buffer counts only if it was read, by its name or among all."""
        if owner not in self._always:
            names = self._wanted.get(owner) or {}
            is_by_name = names and BUFFERS not in names
            self._always[owner] = _ALWAYS | {BUFFERS: {f"[{name}]": None for name in names} if is_by_name else None}
        return self._always[owner]

    def _visit_code(self, value: Any, wanted: Wanted, place: Place) -> None:
        """An object's class, a class's bases, and a function's variables."""
        if isinstance(value, type):
            self.outline[place.path] = value.__qualname__
            for base in value.__bases__:
                if base not in nn.Module.__mro__ and base.__module__ not in ("builtins", "torch._C"):
                    self._add(base, wanted, _inner(place, f"<{base.__name__}>"))
        elif isinstance(value, FunctionType):
            self.outline[place.path] = value.__name__
            module = kinds.module_name(value)
            if self.reads and module in self._wanted:
                is_imported = getattr(sys.modules.get(module), "__dict__", None) is value.__globals__
                if not (is_imported and module in self.reads.modules):
                    self._visit_globals(value.__globals__, module, f"{place.path}.<globals>")
            self._visit_closure(value, closures_of(module), place)
        elif is_helper(value) and not isinstance(value, SimpleNamespace):
            self._add(type(value), _AS_A_CLASS, _inner(place, "__class__"))

    def _visit_closure(self, function: FunctionType, owner: str, place: Place) -> None:
        read = self._wanted.get(owner) or {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            inner = _inner(place, f"<{name}>")._replace(chain=(owner, name))
            if name in read and inner.path not in self._written:
                self.watch.references(cell)
                self._add(self._held(cell, id(cell), kinds.components_of, cell).get("0"), read[name], inner)

    def _visit_globals(self, namespace: dict[str, Any], module: str, path: str) -> None:
        if id(namespace) not in self._seen:
            self._seen[id(namespace)] = path, namespace, None
            self._visit_variables(namespace, self._wanted[module], Place(path, "", None, (module,)))

    def _visit_variables(
        self, namespace: dict[str, Any], wanted: Wanted, place: Place, module: ModuleType | None = None
    ) -> None:
        """The others are not watched, since a script's own change all the time. A `module` may supply some lazily."""
        if wanted is None:
            self.watch.reading(len, namespace)
            names = [name for name, value in namespace.items() if not isinstance(value, ModuleType)]
            wanted = dict.fromkeys(name for name in names if not name.startswith("__"))
        for name in sorted(wanted):
            inner = _inner(place, name)
            if inner.path not in self._written:
                is_plain = module is None or (type(module) is ModuleType and name in namespace)
                reading = partial(namespace.get, name, ABSENT) if is_plain else partial(_attribute, module, name)
                self.watch.reading(reading)
                if (value := self._held(namespace, (id(namespace), name), reading)) is not ABSENT:
                    self._add(value, wanted[name], inner._replace(source=place.source or inner.path))

    def _add(self, value: Any, wanted: Wanted, place: Place) -> None:
        if place.path not in self._written:
            self._pending.append((value, wanted, place))
        elif isinstance(value, list | dict):  # which other objects may share
            self._seen.setdefault(id(value), (place.path, value, None))

    def _held(self, value: Any, key: Any, read: Callable[..., Any], *args: Any) -> Any:
        self.held[key] = self.held.get(key) or self._earlier.get(key) or (value, read(*args))
        return self.held[key][1]


class Reachable(Contents):
    """Finds all that a run can reach next, and keeps each thing's components as they were when it was first met."""

    def __init__(self) -> None:
        self.classes: set[type] = set()  # of the objects that can report their reads
        self.holds_a_generator = False  # Python's or NumPy's global one, other than through a Python module
        super().__init__(None, Reads())

    def meet(self, value: Any, wanted: Wanted = None) -> None:
        """Adds what can be reached from the `wanted` components of a value."""
        self._walk(value, wanted, Place("met"))

    def meet_variables(self, namespace: dict[str, Any], wanted: Wanted) -> None:
        """Adds what can be reached from the `wanted` variables of a namespace."""
        self._visit_variables(namespace, wanted, Place("met"))
        self._walk()

    def _visit(self, value: Any, wanted: Wanted, place: Place) -> None:
        self.holds_a_generator |= is_global_generator(value)
        if not isinstance(value, torch.Tensor):
            super()._visit(value, wanted, place)

    def _visit_variables(
        self, namespace: dict[str, Any], wanted: Wanted, place: Place, module: ModuleType | None = None
    ) -> None:
        """A function that forward() imports from a generator's module is a stand-in, and so holds no generator."""
        module = next((each for each in GENERATOR_MODULES if vars(each) is namespace), module)
        super()._visit_variables(namespace, wanted, place, module)

    def _read_components(
        self, value: Any, components: dict[str, Any], wanted: Wanted
    ) -> tuple[str | None, dict[str, Wanted]]:
        if isinstance(value, type) and not is_library(value.__module__):
            return None, dict.fromkeys(components)
        if can_report(value):
            self.classes.add(type(value))
        return super()._read_components(value, components, wanted)

    def _visit_closure(self, function: FunctionType, owner: str, place: Place) -> None:
        for cell in () if is_library(kinds.module_name(function)) else function.__closure__ or ():
            self._add(cell, None, place)


def digest_of(value: Any) -> str:
    """Returns a digest of all that a value holds."""
    return Contents(value).digests()[MODEL]


def can_report(value: Any) -> bool:
    """Whether a value's class can be made to tell which attributes are read."""
    is_read_by_c = isinstance(value, threading.local | torch.jit.ScriptModule | TorchScript)
    return is_helper(value) and type(value) is not SimpleNamespace and not is_read_by_c


def _is_attribute(label: str) -> bool:
    return not label.startswith(("[", "<", "key "))


def _inner(place: Place, label: str, owner: str | None = None, is_attribute: bool = False) -> Place:
    path, chain = f"{place.path}.{label}", (owner, label) if owner else (*place.chain, label)
    attribute = (None if label in REGISTRIES else path) if is_attribute else place.attribute
    return Place(path, place.source, attribute, chain, place.depth)


def _narrowed(value: Any, wanted: Wanted) -> Wanted:
    """Returns `wanted` if its steps are plain look-ups in a value of this kind, and else None."""
    if wanted is None or isinstance(value, type):
        return wanted if wanted is None else _AS_A_CLASS
    if type(value) is SimpleNamespace or isinstance(value, ModuleType):
        return wanted if not any(step[0] == "[" or step == "__dict__" for step in wanted) else None
    if type(value) is dict and all(step[0] == "[" for step in wanted) and all(type(key) is str for key in value):
        return wanted
    return None


def _attribute(module: ModuleType | None, name: str) -> Any:
    with suppress(Exception):  # a line that names it need not have read it
        return getattr(module, name)
    return ABSENT


def _is_method(member: Any) -> bool:
    return isinstance(member, FunctionType | staticmethod | classmethod | property)
