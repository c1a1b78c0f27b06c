"""Builds take turns: a trace patches global state, and a comparison or a timing needs the GPU to itself.

A build gives up its turn while it only waits for compilers or for a file. Another may then trace.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from monai_trt.errors import NeedsPyTorch
from monai_trt.process import interrupts
from monai_trt.process.forks import after_fork
from monai_trt.process.locks import Lock

_lock = Lock()
_builders: list[int] = []  # the thread of each block of `exclusive` that is under way, with or without its turn
_is_abandoned = False


class _Thread(threading.local):
    depth = 0  # of its blocks of `exclusive`. It holds the lock unless this is 0


_thread = _Thread()


@contextmanager
def exclusive() -> Iterator[None]:
    """Waits for this thread's turn, and keeps it within the block. Blocks may be nested.

    Raises NeedsPyTorch in a process that was forked in the middle of another thread's build.
    """
    if _is_abandoned:
        raise NeedsPyTorch(
            "This process was forked during a build, which left the exporter half way through its work. "
            "Call the model once before forking, or start the process with 'spawn'."
        )
    depth = _thread.depth
    _builders.append(threading.get_ident())
    try:
        _hold(depth + 1)
        with interrupts.deferred_in_imports():
            yield
    finally:
        _hold(min(depth, _thread.depth))
        _builders.remove(threading.get_ident())


@contextmanager
def released() -> Iterator[None]:
    """Gives up this thread's turn within the block, if it has it. The block must neither trace nor run forward()."""
    depth = _thread.depth
    try:
        _hold(0)
        yield
    except KeyboardInterrupt:  # which ends the build, and should not wait for another's trace first
        depth = 0
        raise
    finally:
        _hold(depth)
    interrupts.deliver()


def _hold(depth: int) -> None:
    """Ctrl-C may end the wait for the lock, so no `with` could pair each release with an acquisition."""
    if depth and not _thread.depth:
        _lock.acquire()
    _thread.depth = depth
    if not depth:
        with suppress(RuntimeError):  # this thread does not hold it
            _lock.release()


@after_fork
def _note_fork() -> None:
    global _is_abandoned
    _is_abandoned |= any(builder != threading.get_ident() for builder in _builders)
