"""A forward() that we run may draw from Python's or NumPy's global generator, while other threads draw too.

So it draws from copies. Restoring the global ones would make the other threads repeat themselves.
"""

import copy
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from monai_trt.process.imports import import_depth
from monai_trt.process.locks import Lock
from monai_trt.process.threads import is_alone, module_of

GENERATOR_MODULES = (random, np.random, np.random.mtrand)

# The functions of those modules are the methods of one hidden generator each. Three of NumPy's call such a method.
_GENERATORS = _PYTHON, _NUMPY = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
_METHODS: dict[Any, Any] = {
    function: function
    for module in GENERATOR_MODULES
    for function in vars(module).values()
    if getattr(function, "__self__", None) in _GENERATORS
} | {np.random.seed: _NUMPY.seed, np.random.sample: _NUMPY.random_sample, np.random.ranf: _NUMPY.random_sample}


@dataclass
class Draws:
    """What became of Python's and NumPy's global generators during a block."""

    by_this_thread: bool = False
    by_any_thread: bool = False


class _Thread(threading.local):
    draw: Callable[..., Any] | None = None  # takes a global generator's method and its arguments


_thread = _Thread()


def _stand_in(function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def draw(*args: Any, **kwargs: Any) -> Any:
        return _thread.draw(_METHODS[function], *args, **kwargs) if _thread.draw else function(*args, **kwargs)

    return draw


# By identity, since a module's other variables need not be hashable. `id` itself runs every audit hook, as filelock's.
_id = object.__hash__
_STAND_INS = {_id(function): _stand_in(function) for function in _METHODS}
_ORIGINALS = {_id(_STAND_INS[_id(function)]): function for function in _METHODS}


def is_global_generator(value: Any) -> bool:
    """Whether `value` is the global generator of `random` or `np.random`, or a function that uses it."""
    return _id(value) in _STAND_INS or any(value is generator for generator in _GENERATORS)


@contextmanager
def private_draws() -> Iterator[Draws]:
    """On this thread, the functions of `random` and `np.random` use copies, under whichever name they were imported.

    The record that it gives is complete after the block. A draw that an import makes is not counted as this thread's.
    """
    draws, depth, outer = Draws(), import_depth(sys._getframe()), _thread.draw
    copies = {generator: copy.deepcopy(generator) for generator in _GENERATORS}

    def draw(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        draws.by_this_thread |= import_depth(sys._getframe()) == depth
        return getattr(copies[method.__self__], method.__name__)(*args, **kwargs)

    python, numpy, was_alone = _PYTHON.getstate(), _NUMPY.get_state(legacy=False), is_alone()
    try:
        with _redirected():
            _thread.draw = draw
            yield draws
    finally:
        _thread.draw = outer
        draws.by_any_thread = python != _PYTHON.getstate() or repr(numpy) != repr(_NUMPY.get_state(legacy=False))
        if draws.by_any_thread and was_alone and is_alone():  # through a reference that no module holds
            draws.by_this_thread = True
            _PYTHON.setstate(python)
            _NUMPY.set_state(numpy)


class _GeneratorModule(ModuleType):
    """Its variables stay as they are. Only a thread within `private_draws` gets stand-ins for them."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if not _thread.draw:
            return value
        if name == "__dict__" and not module_of(sys._getframe(1)).startswith("monai_trt."):  # as in vars(random)
            return {key: _STAND_INS.get(_id(each), each) for key, each in value.copy().items()}
        return _STAND_INS.get(_id(value), value)


_lock = Lock()
_blocks: set[object] = set()  # those of several threads may overlap


@contextmanager
def _redirected() -> Iterator[None]:
    block = object()
    try:
        with _lock:
            _blocks.add(block)
            _redirect(_GeneratorModule, _STAND_INS)
        yield
    finally:
        with _lock:
            _blocks.discard(block)
            if not _blocks:
                _redirect(ModuleType, _ORIGINALS)


def _redirect(kind: type[ModuleType], replacements: dict[int, Any]) -> None:
    """A name from `from random import ...` is read without asking the generator's module, so it is replaced."""
    for module in list(sys.modules.values()):
        if any(module is each for each in GENERATOR_MODULES):
            module.__class__ = kind
        elif issubclass(type(module), ModuleType):
            variables = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
            if not replacements.keys().isdisjoint(map(_id, (before := variables.copy()).values())):
                variables |= {name: replacements[_id(old)] for name, old in before.items() if _id(old) in replacements}
