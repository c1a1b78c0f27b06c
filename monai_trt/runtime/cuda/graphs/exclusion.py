"""While any stream is being captured, CUDA fails every thread's wait for the whole device. So the two take turns."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from monai_trt.process.locks import Lock
from monai_trt.process.patches import patched
from monai_trt.process.threads import is_alone, other_stacks
from monai_trt.torch_internals import DEVICE_WIDE_CALLS

_turn = Lock()
_waiting_work: set[object] = set()

_WAITING = {
    function.__code__
    for module in (torch.cuda, torch.accelerator)
    for function in (module.synchronize, module.empty_cache)
}


@contextmanager
def no_capture() -> Iterator[None]:
    """For work of ours that may wait for the device, as TensorRT's builder does. Several threads may be within it."""
    work = object()
    try:
        with _turn:
            _waiting_work.add(work)
        yield
    finally:
        _waiting_work.discard(work)


@contextmanager
def turn_to_capture() -> Iterator[bool]:
    """Whether a capture in this block harms no other thread. Those that synchronise through torch wait for its end."""
    with ExitStack() as turn:
        if _may_wait_unseen() or not _turn.acquire(blocking=False):
            yield False
            return
        turn.callback(_turn.release)
        if _waiting_work:
            yield False
            return
        capturing = Lock()
        turn.enter_context(capturing)
        for owner, name in DEVICE_WIDE_CALLS:
            turn.enter_context(patched(owner, name, partial(_after, capturing, getattr(owner, name))))
        # A thread that got past the patches is still inside the public function.
        yield not any(frame.f_code in _WAITING for frames in other_stacks() for frame in frames)


def _may_wait_unseen() -> bool:
    """cuDNN waits for the device when it times its algorithms, and other libraries have calls of their own."""
    return (torch.backends.cudnn.benchmark or _has_other_cuda_library()) and not is_alone()


def _has_other_cuda_library() -> bool:
    """MONAI imports CuPy wherever it is installed, so that one counts only once it holds memory."""
    pool = getattr(sys.modules.get("cupy"), "get_default_memory_pool", None)
    return "numba.cuda" in sys.modules or "pycuda" in sys.modules or bool(pool and pool().total_bytes())


def _after(capturing: Lock, call: Callable[..., Any], *args: Any) -> Any:
    with capturing:
        pass
    return call(*args)
