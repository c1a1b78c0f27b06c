"""A build makes millions of objects. Python would look through all of the process's for garbage, several times."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from monai_trt.process.forks import after_fork

_NEW_OBJECTS = 100_000  # between two collections of the youngest. Python's own threshold is 700

_before: list[tuple[int, ...]] = []


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raises the garbage collector's threshold within the block, for one thread at a time.

    A threshold that the program has set higher, or sets meanwhile, stays.
    """
    if not 0 < (thresholds := gc.get_threshold())[0] < _NEW_OBJECTS:
        yield
        return
    try:
        _before.append(thresholds)
        gc.set_threshold(_NEW_OBJECTS)
        yield
    finally:
        _restore()


@after_fork
def _restore() -> None:
    with suppress(IndexError):
        threshold, *_ = _before.pop()
        if gc.get_threshold()[0] == _NEW_OBJECTS:
            gc.set_threshold(threshold)
