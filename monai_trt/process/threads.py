"""What the other threads of this process are doing."""

import gc
import inspect
import sys
import threading
import traceback
from types import FrameType

# The modules of threads that serve a library. They run no code of the user's that computes or draws random numbers.
_SERVICES = (
    "IPython.core.history",
    "ipykernel.",
    "monai_trt.process.progress",
    "multiprocessing.queues",
    "torch.utils.data._utils.pin_memory",
    "tqdm.",
)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ATTEMPTS = 100


def stack(frame: FrameType) -> list[FrameType]:
    """`frame` and its callers, from the innermost outwards."""
    return [caller for caller, _ in traceback.walk_stack(frame)]


def module_of(frame: FrameType) -> str:
    """The name of the Python module whose code runs in `frame`."""
    return str(frame.f_globals.get("__name__"))


def other_stacks() -> list[list[FrameType]]:
    """The `stack` of each thread but this one."""
    # The threads run on while we look, and a generator that has yielded meanwhile no longer knows its caller.
    for _ in range(_ATTEMPTS):
        stacks = list(map(stack, _other_frames()))
        if not any(frames[-1].f_code.co_flags & _RESUMABLE for frames in stacks):
            break
    return stacks


def _other_frames() -> list[FrameType]:
    collects = gc.isenabled()
    try:
        gc.disable()  # Python 3.11 deadlocks if it collects a thread-local object while it lists the threads
        frames = sys._current_frames()
    finally:
        if collects:
            gc.enable()
    del frames[threading.get_ident()]
    return list(frames.values())


def is_alone() -> bool:
    """Whether no other thread could run the user's code."""
    return all(map(_is_service, other_stacks()))


def _is_service(frames: list[FrameType]) -> bool:
    modules = (module_of(frame) for frame in reversed(frames))
    return next((name for name in modules if name != threading.__name__), "").startswith(_SERVICES)
