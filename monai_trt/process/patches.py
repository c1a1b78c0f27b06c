"""The one way in which we replace another package's attributes for a while."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from monai_trt.process.locks import Lock

_lock = Lock()
_open: set[object] = set()  # the blocks that have not ended
_patches: dict[tuple[int, str], list[tuple[object, Any, bool, Any]]] = {}  # of each attribute, from the oldest


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute for all threads, within the block. What somebody else puts there meanwhile stays.

    Blocks of several threads may end in any order. One that ends under a later one is undone with that.
    Raises AttributeError if `owner` has no such attribute, so that a change in a library is noticed.
    """
    place, block = (id(owner), name), object()
    try:
        with _lock:
            before = name in vars(owner), vars(owner).get(name, getattr(owner, name))
            _open.add(block)
            _patches.setdefault(place, []).append((block, value, *before))
            setattr(owner, name, value)
        yield
    finally:
        with _lock:
            _open.discard(block)
            patches = _patches.pop(place, [])
            while patches and patches[-1][0] not in _open:
                _, ours, was_own, theirs = patches.pop()
                if vars(owner).get(name) is ours:
                    setattr(owner, name, theirs) if was_own else delattr(owner, name)
            if patches:
                _patches[place] = patches


@contextmanager
def patched_here(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """As `patched`, for a function. Other threads keep the original, and so does a child that one of them forks."""
    with switched(getattr(owner, name), replacement) as switch, patched(owner, name, switch):
        yield


@contextmanager
def switched(original: Callable[..., Any], replacement: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """A function that is `replacement` on this thread and within this block, and else `original`."""
    here = threading.local()
    here.function = replacement

    @functools.wraps(original)
    def switch(*args: Any, **kwargs: Any) -> Any:
        return getattr(here, "function", original)(*args, **kwargs)

    try:
        yield switch if isinstance(original, FunctionType) else staticmethod(switch)  # a builtin binds to no instance
    finally:
        del here.function


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Takes any arguments."""
