"""For a thread's trace function: code that it need not see, and code that the program has not called."""

import ctypes
import gc
import inspect
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend_tracing = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))


def untraced(function: Callable[..., Result], *args: Any) -> Result:
    """Calls a function unseen by this thread's trace and profile functions.

    To unset those instead would have Python 3.12 instrument all code anew.
    """
    return sys.call_tracing(_suspended, (function, args))  # which restores the thread's state, whatever is raised


def _suspended(function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    _suspend_tracing(_thread_state())
    return function(*args)


@contextmanager
def around_collections(before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Within the block, calls the two on the collecting thread around each garbage collection and its callbacks."""

    def first(phase: str, _: Any) -> None:
        if phase == "start":
            before()

    def last(phase: str, _: Any) -> None:
        if phase == "stop":
            after()

    try:
        gc.callbacks.append(last)
        gc.callbacks.insert(0, first)
        yield
    finally:
        for callback in first, last:
            with suppress(ValueError):
                gc.callbacks.remove(callback)


def handles_a_signal(frame: FrameType) -> bool:
    """Whether a frame that is just starting was given a signal's number and the frame that it interrupts."""
    code, variables = frame.f_code, frame.f_locals
    arguments = list(map(variables.get, code.co_varnames[: code.co_argcount]))
    if code.co_flags & inspect.CO_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    return any(
        type(given) is FrameType and given is frame.f_back and type(number) is int and number in signal.valid_signals()
        for number, given in pairwise(arguments)
    )
