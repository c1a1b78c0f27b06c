"""Tells quickly that objects are as they were. Each check is a loop in C over a flat list."""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import chain, compress, starmap
from operator import call, is_not
from types import MethodType
from typing import Any

import numpy as np

_BOUNDARY = (None,)  # between two holders, so that an item that moves from one list to the next is seen
_BY_VALUE = (int, float, str, bytes)
_WORD = ctypes.sizeof(ctypes.c_void_p)
_ITEMS = list.__basicsize__ - 2 * _WORD  # a list ends with the address of its items, and their capacity
_VERSION = object.__basicsize__ + _WORD  # a dict begins with its length and its version, as PEP 509 defines it
_CLASS = _WORD  # an object begins with its count of references and its class
_ATTRIBUTES = -3 * _WORD  # the address of its dict lies before it, where Python manages that dict
_MANAGED_DICT = 1 << 4
_HAS_VERSIONS = sys.version_info < (3, 13)


class Watch:
    """Remembers objects and values. Tell it of a thing before reading that thing, so no change falls in between."""

    def __init__(self) -> None:
        self._marked, self._others = _Holders(), _Holders()
        self._marks: list[int] = []  # the addresses of words, one of which changes whenever a marked holder does
        self._passed: bytes | None = None  # those words when the marked holders were last found the same
        self._readings: list[Callable[[], Any]] = []
        self._values: list[Any] = []

    def references(self, *holders: Any) -> None:
        """Watches all that the holders refer to directly, such as a list's items or a function's code."""
        for holder in holders:
            if holder is not None:
                self._marks += (marks := _marks_of(holder))
                (self._marked if marks else self._others).add(holder)

    def keys(self, mapping: dict[Any, Any]) -> None:
        """Watches a dict's keys too. If they are strings, `references` sees only its values."""
        self._marks += (marks := _marks_of(mapping))
        (self._marked if marks else self._others).add_keys(mapping)

    def reading(self, function: Callable[..., Any], *args: Any) -> None:
        """Watches what this call returns."""
        self._readings.append(partial(function, *args))
        self._values.append(function(*args))

    def is_current(self) -> bool:
        """Whether all are the same objects, or equal numbers or strings. Nothing may be added afterwards."""
        # A network's dicts hold thousands of objects, and to fetch those from memory takes a millisecond.
        if (words := self._read_marks()) != self._passed:
            if not self._marked.are_the_same():
                return False
            self._passed = words
        return self._others.are_the_same() and _are_same(list(map(call, self._readings)), self._values)

    @cached_property
    def _read_marks(self) -> Callable[[], bytes]:
        if not self._marks:
            return bytes
        addresses = np.unique(np.array(self._marks, np.intp))
        indices = (addresses - addresses[0]) // _WORD
        span = (ctypes.c_size_t * (int(indices[-1]) + 1)).from_address(int(addresses[0]))
        return lambda: np.frombuffer(memoryview(span), np.uintp).take(indices).tobytes()


def _marks_of(holder: Any) -> tuple[int, ...]:
    """Returns where a dict has its version, or where an object that has nothing else has its class and its dict."""
    if not _HAS_VERSIONS:
        return ()
    kind, address = type(holder), id(holder)
    if kind is dict:
        return (address + _VERSION,)
    is_plain = (kind.__basicsize__, kind.__itemsize__) == (Watch.__basicsize__, 0) and not hasattr(kind, "__slots__")
    if is_plain and kind.__flags__ & _MANAGED_DICT:
        attributes = ctypes.c_size_t.from_address(address + _ATTRIBUTES).value
        if list(map(id, gc.get_referents(holder))) == [attributes, id(kind)]:
            return address + _CLASS, address + _ATTRIBUTES
    return ()


class _Holders:
    """Some objects, with all that they referred to when they were added."""

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self._referents: list[Any] = []
        self._key_views: list[Iterable[Any]] = []
        self._keys: list[Any] = []

    def add(self, holder: Any) -> None:
        self.holders += holder, _BOUNDARY
        self._referents += gc.get_referents(holder, _BOUNDARY)

    def add_keys(self, mapping: dict[Any, Any]) -> None:
        self._key_views.append(dict.keys(mapping))
        self._keys += self._key_views[-1]

    def are_the_same(self) -> bool:
        keys = list(chain.from_iterable(self._key_views))
        return _are_same(gc.get_referents(*self.holders), self._referents) and _are_same(keys, self._keys)


def _are_same(now: list[Any], then: list[Any]) -> bool:
    if len(now) != len(then):
        return False
    if _addresses(now) == _addresses(then):
        return True
    return all(starmap(is_as_good, compress(zip(now, then, strict=True), map(is_not, now, then))))


def _addresses(objects: list[Any]) -> bytes:
    """Returns the addresses of a list's items. Comparing those is many times as fast as `is` for each."""
    return ctypes.string_at(ctypes.c_size_t.from_address(id(objects) + _ITEMS).value, len(objects) * _WORD)


def is_as_good(now: Any, then: Any) -> bool:
    """Whether two values are one object, or equal numbers, strings or bound methods, which are often made anew."""
    if now is then or type(now) is not type(then):
        return now is then
    return repr(now) == repr(then) if type(now) in _BY_VALUE else type(now) is MethodType and now == then
