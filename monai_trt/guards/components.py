"""What a value of any kind consists of, and how to notice that it has changed."""

import gc
import hashlib
import inspect
import io
import os
import pickle
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache, partial
from itertools import count
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any, cast

import numpy as np
import torch
import xxhash
from torch import nn

from monai_trt.guards.watch import Watch, is_as_good
from monai_trt.model import scripted
from monai_trt.model.members import (
    CONTAINERS,
    SCRIPT_CODE,
    SERVICES,
    Members,
    is_helper,
    is_library,
    members_of,
    slots_of,
)
from monai_trt.process.generators import is_global_generator
from monai_trt.torch_internals import Script, tree_leaves

ABSENT = object()
STATE = "<state>"  # the label of a hash of what C code keeps, which is None if that cannot be read
CACHE = "<cache>"  # the label of a cached function's results
SCALARS = (NoneType, bool, int, float, complex, str, bytes, slice, range, Enum, np.generic, torch.dtype, PurePath)
LRU_CACHE = type(lru_cache(print))
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_REFERRING = (MethodType, BuiltinFunctionType, partial, property, classmethod, CellType, *_VIEWS)
_STATELESS = (*CONTAINERS, nn.Module, type, FunctionType, threading.local, LRU_CACHE, *_REFERRING)
_BUILT_IN = frozenset(CONTAINERS)  # most of what a walk meets, and so asked for first
_PLAIN_BASES = {object, SimpleNamespace, *CONTAINERS}
_HEAP_TYPE = 1 << 9
_AFTER_THE_TABLE = 5  # a cached function refers to the function, a marker, two classes and its attributes
_uses = count()


class Components(dict[str, Any]):
    """The components of a value, by the name of an attribute or by "[key]"."""

    members: Members | None = None  # from which they were taken


def are_alike(now: Any, then: Any) -> bool:
    """Whether two values are one, or are components with the same labels and values in the same order."""
    if type(now) is type(then) is Components:
        return list(now) == list(then) and all(map(is_as_good, now.values(), then.values()))
    return now is then


def unwrapped(value: Any) -> Any:
    """Returns a value without the wrappers that libraries put around a function, some of which come and go."""
    if type(value) is LRU_CACHE and _belongs_to_library(value):  # which any caller may fill
        value = value.__wrapped__
    while type(value) is staticmethod or (
        type(value) is FunctionType and is_library(module_name(value)) and _only_wraps(value)
    ):
        value = cast(Any, value).__wrapped__
    return value.__repr__.__self__ if type(value) in weakref.ProxyTypes and dir(value) else value


def _belongs_to_library(function: Any) -> bool:
    """Unlike a program's own cache around a library's function."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    return is_library(module) and getattr(sys.modules.get(module), name, None) is function


def _only_wraps(function: FunctionType) -> bool:
    """One from `singledispatch` chooses among several."""
    return hasattr(function, "__wrapped__") and not hasattr(function, "registry")


def module_name(function: FunctionType) -> str:
    """Returns the name of the module whose globals a function reads."""
    return str(function.__globals__.get("__name__"))


def name_of(value: Any) -> str | None:
    """Returns a name that stands for all of a value, such as a builtin's, or None if there is none."""
    if type(value) in _BUILT_IN and value is not sys.modules:
        return None
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, CodeType):
        return _code_digest(value)
    if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, CONTAINERS):
        return f"{value.__module__}.{value.__qualname__}"
    if type(value).__module__ == "torch._ops" and not isinstance(value, ModuleType):
        return str(value)
    if value is sys.modules or value is os.environ or isinstance(value, io.IOBase) or is_global_generator(value):
        return "part of the process"
    return None


def components_of(value: Any, is_root: bool = False) -> Components:
    """Returns the components of anything but a tensor and a Python module."""
    if (special := _special_components(value)) is not None:
        return Components(special)
    members = members_of(value, is_root)
    attributes, items = members or ({}, {})
    components = Components(
        attributes | {label_of(key, index): item for index, (key, item) in enumerate(items.items())}
    )
    components.update({f"key {index}": key for index, key in enumerate(items) if type(key) not in (str, int)})
    components.update({STATE: _state(value)} if _has_state(value) else {})
    components.update({"<factory>": value.default_factory} if isinstance(value, defaultdict) else {})
    components.members = members
    return components


def _special_components(value: Any) -> dict[str, Any] | None:
    if type(value) in _BUILT_IN:
        return None
    if isinstance(value, type):
        return {name: item for name, item in vars(value).items() if _may_matter(name, item)}
    if isinstance(value, FunctionType):
        own = {"code": value.__code__, "defaults": value.__defaults__, "keywords": value.__kwdefaults__}
        if is_library(module_name(value)):
            return own | {name: item for name, item in vars(value).items() if name == "registry"}
        return own | vars(value)
    if isinstance(value, torch.ScriptFunction):
        return {"code": scripted.code_of(value.inlined_graph)}
    if isinstance(value, torch.ScriptMethod):
        return {"name": value.name, "owner": Script(value.owner).module()}
    if isinstance(value, LRU_CACHE):
        return {"function": value.__wrapped__, CACHE: by_stable_keys(_cache_of(value)[1])}
    if isinstance(value, _REFERRING):
        return {str(index): item for index, item in enumerate(gc.get_referents(value))}
    if isinstance(value, ContextVar | weakref.ref):
        return {"<value>": _referent(value)}
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return {"shape": value.shape, "items": value.ravel().tolist()}
    return None


def watch_components(watch: Watch, value: Any, skipped: set[str]) -> None:
    """Watches all of a value's components but the `skipped` ones, among which "*" stands for any new one."""
    if isinstance(value, SCRIPT_CODE) or (isinstance(value, tuple | frozenset) and not hasattr(value, "__dict__")):
        return
    for reading in scripted.readings_of(value) if isinstance(value, torch.jit.ScriptModule) else ():
        watch.reading(reading)
    if isinstance(value, ContextVar | weakref.ref):
        return watch.reading(_referent, value)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return watch.reading(value.tobytes)
    if _has_state(value) and not _is_immutable(value):
        watch.reading(_state, value)
    attributes = gc.get_referents(vars(value))[0] if isinstance(value, type) else getattr(value, "__dict__", None)
    if isinstance(value, threading.local):  # whose dict is another on each thread
        watch.reading(lambda: len(vars(value)))
        return _each(watch, partial(getattr, value), vars(value))
    if isinstance(value, LRU_CACHE):
        watch.keys(table := _cache_of(value)[0])
        return watch.references(table, attributes)
    if isinstance(value, dict) and not skipped and value:
        watch.keys(value)
    if not skipped:
        return watch.references(value, attributes)
    watch.reading(type, value)
    _each(watch, partial(getattr, value), set(slots_of(value)) - skipped)
    for mapping, label in (attributes, lambda name, _: name), (value, label_of):
        if isinstance(mapping, dict):
            _each(watch, mapping.get, [key for index, key in enumerate(mapping) if label(key, index) not in skipped])
            if "*" not in skipped:
                watch.reading(len, mapping)


def _each(watch: Watch, get: Callable[..., Any], keys: Any) -> None:
    for key in list(keys):
        watch.reading(get, key, ABSENT)


def _referent(value: Any) -> Any:
    with suppress(LookupError):
        return value.get() if isinstance(value, ContextVar) else value()


def label_of(key: Any, index: int) -> str:
    """Returns the label of a container's item, from its key and its position."""
    return f"[{key}]" if type(key) is str else f"[#{key if type(key) is int else f'key {index}'}]"


def _may_matter(name: str, member: Any) -> bool:
    """Whether a class's member may decide a result. Python keeps its own records there too."""
    if name.startswith("__") and name.endswith("__"):
        return isinstance(member, FunctionType) and name not in ("__init__", "__repr__", "__getattribute__")
    return not name.startswith("_abc_")


def _has_state(value: Any) -> bool:
    """Whether C code keeps more of it than attributes and items, as of an array or a random generator."""
    if isinstance(value, _STATELESS):
        return False
    kind: type = type(value)
    return not is_helper(value) or _has_foreign_base(kind)


def _is_immutable(value: Any) -> bool:
    """Whether a value has a hash of its contents, which by Python's rule only an immutable one has."""
    with suppress(Exception):
        return hash(value) != object.__hash__(value)
    return False


@lru_cache(1024)
def _has_foreign_base(kind: type) -> bool:
    return any(
        base not in _PLAIN_BASES
        and (not base.__flags__ & _HEAP_TYPE or isinstance(vars(base).get("__new__"), BuiltinFunctionType))
        for base in kind.__mro__
    )


def _state(value: Any) -> int | None:
    if isinstance(value, np.ma.MaskedArray):
        return hash((_state(np.asarray(value)), _state(np.ma.getmaskarray(value))))
    if isinstance(value, np.ndarray):
        plain = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return xxhash.xxh3_64_intdigest(plain.data, xxhash.xxh32_intdigest(f"{value.dtype}{value.shape}".encode()))
    if isinstance(value, Iterator) or type(value).__module__.startswith(SERVICES):
        return 0
    with suppress(Exception):
        return xxhash.xxh3_64_intdigest(memoryview(value))
    with suppress(Exception):
        # For a constant such as torch.channels_last, pickle would name whichever module it finds it in first.
        if getattr(value, "__module__", None) is None and isinstance(name := value.__reduce_ex__(4), str):
            return xxhash.xxh3_64_intdigest(name.encode())
        return xxhash.xxh3_64_intdigest(pickle.dumps(value))
    return None


def state_of_file(file: str) -> str | None:
    """Returns a digest of a file's bytes, or None if there is no such file."""
    with suppress(OSError):
        if os.path.isfile(file):
            status = os.stat(file)
            return _file_digest(os.path.abspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


@lru_cache(256)
def _file_digest(file: str, *_: int) -> str:
    with io.FileIO(file) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _cache_of(function: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Returns a cached function's own table, and its results by their arguments. A bounded table holds links."""
    _, *links, table = gc.get_referents(function)[:-_AFTER_THE_TABLE]
    return table, dict(zip(links[::3], links[1::3], strict=True) if links else table)


def by_stable_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    """Returns a cache's items under names that do not depend on the order in which it was filled."""

    def spelled(key: Any) -> str:
        if isinstance(key, tuple):
            return repr(list(map(spelled, key)))
        if type(key) is object:  # functools puts one before the keywords
            return ""
        return object.__repr__(key) if isinstance(key, nn.Module | torch.Tensor) else repr(key)

    named = {xxhash.xxh3_64_hexdigest(ascii(spelled(key)).encode()): item for key, item in list(mapping.items())}
    return dict(sorted(named.items()))


def may_hold_a_file(function: Any) -> bool:
    """Whether a cached function has results that no arguments explain, or has been given a file's path."""
    code = getattr(unwrapped(function.__wrapped__), "__code__", None)
    if code and not code.co_argcount + code.co_kwonlyargcount and not code.co_flags & inspect.CO_VARARGS:
        return True
    arguments = list(_cache_of(function)[0])
    return any(isinstance(leaf, str | PurePath) and os.path.isfile(leaf) for leaf in tree_leaves(arguments))


def position_of_iterator() -> str:
    """Returns a new text each time. An iterator's position cannot be read, so it counts as changed."""
    return f"iterator {next(_uses)}"


@lru_cache(4096)
def _code_digest(code: CodeType) -> str:
    """Returns a digest of the code as it is loaded, which covers notebooks and patched methods too."""

    def spelled(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _code_digest(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    text = repr([code.co_code, code.co_names, code.co_varnames, code.co_freevars, *map(spelled, code.co_consts)])
    return xxhash.xxh3_64_hexdigest(text.encode())
