"""Notices changed attributes, items and variables. Each check is a loop in C over a flat list."""

import gc
from collections.abc import Iterable, Mapping, Sized
from logging import Logger
from operator import getitem, is_
from typing import Any

import numpy as np

from monai_trt.model.members import CONTAINERS

_ARRAY_SAMPLE = 2**14
_IMMUTABLE = (int, float, str)


class Watch:
    """Tell it of a thing before reading that thing, so that no change falls between the two."""

    def __init__(self) -> None:
        self._known: set[Any] = set()
        self._mappings: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._sized: list[Sized] = []
        self._lengths: list[int] = []
        self._holders: list[Any] = []
        self._referents: list[Any] = []
        self._arrays: list[np.ndarray] = []
        self._samples: list[bytes] = []

    def holder(self, value: Any, names: Iterable[str]) -> None:
        """A container, an array, or an object of whose attributes `names` matter."""
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, tuple | frozenset | Logger):
            return
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, dict | list):
            self.length(value)
        if attributes is None or hasattr(type(value), "__slots__") or isinstance(value, CONTAINERS):
            self.references(value)
        if attributes is not None:
            self.length(attributes)
            self.entries(attributes, attributes if isinstance(value, CONTAINERS) else names)
            if isinstance(value, CONTAINERS):  # which may keep its items in an attribute
                for inner in (item for item in attributes.values() if isinstance(item, dict | list)):
                    self.references(inner)

    def entries(self, mapping: Mapping[str, Any], keys: Iterable[str]) -> None:
        for key in keys:
            if key in mapping and self._is_new(id(mapping), key):
                self._mappings.append(mapping)
                self._keys.append(key)
                self._values.append(mapping[key])

    def length(self, sized: Sized) -> None:
        if self._is_new(id(sized), len):
            self._sized.append(sized)
            self._lengths.append(len(sized))

    def references(self, holder: Any) -> None:
        """All that it refers to directly: a list's items, a function's code, or an object's slots."""
        if self._is_new(id(holder)):
            self._holders.append(holder)
            self._referents += gc.get_referents(holder)

    def _array(self, array: np.ndarray) -> None:
        if self._is_new(id(array)):
            self._arrays.append(array)
            self._samples.append(_sample(array))

    def is_current(self) -> bool:
        try:
            values = list(map(getitem, self._mappings, self._keys))
        except KeyError:
            return False
        return (
            list(map(len, self._sized)) == self._lengths
            and _are_same(values, self._values)
            and _are_same(gc.get_referents(*self._holders), self._referents)
            and list(map(_sample, self._arrays)) == self._samples
        )

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._known
        self._known.add(key)
        return is_new


def _are_same(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and (all(map(is_, now, then)) or all(map(_is_as_good, now, then)))


def _is_as_good(now: Any, then: Any) -> bool:
    """A loop may assign the same number again before each call."""
    return now is then or (type(now) is type(then) and type(now) in _IMMUTABLE and repr(now) == repr(then))


def _sample(array: np.ndarray) -> bytes:
    plain = np.asarray(array)
    return (plain if plain.size <= _ARRAY_SAMPLE else plain.flat[:: plain.size // _ARRAY_SAMPLE | 1]).tobytes()
