"""Holds Ctrl-C back where it would leave the process broken. A second Ctrl-C is never held back."""

import signal
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any

from monai_trt.process.forks import after_fork
from monai_trt.process.imports import import_depth


def deferred(safe_points: Container[CodeType] = ()) -> AbstractContextManager[None]:
    """Ctrl-C waits for the block's end, for `deliver()`, or for a call of one of the functions in `safe_points`."""
    return _guarded(safe_points)


def deferred_in_imports() -> AbstractContextManager[None]:
    """Only a Ctrl-C that meets an import waits: for the block's end, or the start of a deferring block in it."""
    return _guarded(None)


class _Thread(threading.local):
    stop: threading.Event | None = None


_thread = _Thread()


def interrupt_on(stop: threading.Event) -> None:
    """For a thread of ours, which gets no signals. Once `stop` is set, its safe points raise KeyboardInterrupt."""
    _thread.stop = stop


def deliver() -> None:
    """Runs the program's own handler, which usually raises KeyboardInterrupt, if a Ctrl-C is waiting."""
    if _thread.stop and _thread.stop.is_set():
        raise KeyboardInterrupt
    if _is_main_thread() and isinstance(gate := signal.getsignal(signal.SIGINT), _Gate):
        gate.deliver()


class _Gate:
    """Stands in for the program's handler."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler
        self.safe_points: Container[CodeType] | None = None  # None while any moment is safe
        self._import_depth = import_depth(sys._getframe())
        self._is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_pending or (self.safe_points is None and not self._is_importing(frame)):
            self.handler(number, frame)  # an earlier one stays pending, as C code may swallow this exception
            return
        self._is_pending = True
        if self.safe_points and sys.getprofile() is None:
            sys.setprofile(self._watch)  # so that safe points cost nothing until they are needed

    def deliver(self) -> None:
        if self._is_pending:
            self._is_pending = False
            if sys.getprofile() == self._watch:
                sys.setprofile(None)
            self.handler(signal.SIGINT, sys._getframe())

    def _watch(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code in (self.safe_points or ()) and not self._is_importing(frame):
            self.deliver()

    def _is_importing(self, frame: FrameType | None) -> bool:
        return frame is not None and import_depth(frame) > self._import_depth


@contextmanager
def _guarded(safe_points: Container[CodeType] | None) -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not _is_main_thread() or not callable(handler):  # no signal will come
        deliver()
        yield
        return
    gate = handler if isinstance(handler, _Gate) else _Gate(handler)
    outer = gate.safe_points
    gate.deliver()
    try:
        gate.safe_points = outer if safe_points is None else safe_points
        if gate is not handler:
            signal.signal(signal.SIGINT, gate)
        yield
    finally:
        gate.safe_points = outer
        if gate is not handler:
            _remove_gate()
        if outer is None:
            gate.deliver()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@after_fork
def _remove_gate() -> None:
    if isinstance(gate := signal.getsignal(signal.SIGINT), _Gate):
        signal.signal(signal.SIGINT, gate.handler)
