"""One build at a time: torch.export patches global state, and two builds would compete for GPU memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    with _lock:
        yield
