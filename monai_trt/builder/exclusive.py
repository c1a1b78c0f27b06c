"""One build at a time: torch.export patches global state, and two builds would compete for GPU memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from monai_trt.errors import NeedsPyTorch
from monai_trt.process import interrupts
from monai_trt.process.collector import collecting_rarely
from monai_trt.process.forks import after_fork
from monai_trt.process.locks import Lock

_lock = Lock()
_builder: int | None = None  # the thread that holds the lock
_is_abandoned = False


@contextmanager
def exclusive() -> Iterator[None]:
    """Raises NeedsPyTorch in a process that was forked in the middle of another thread's build."""
    global _builder
    if _is_abandoned:
        raise NeedsPyTorch(
            "This process was forked during a build, which left the exporter half way through its work. "
            "Call the model once before forking, or start the process with 'spawn'."
        )
    with _lock, interrupts.deferred_in_imports(), collecting_rarely():
        outer = _builder
        try:
            _builder = threading.get_ident()
            yield
        finally:
            _builder = outer


@after_fork
def _note_fork() -> None:
    global _is_abandoned
    _is_abandoned |= _builder not in (None, threading.get_ident())
