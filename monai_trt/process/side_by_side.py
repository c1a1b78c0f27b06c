"""First calls of several hooked modules at once, so that one is traced while the others' kernels compile."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from typing import TypeVar

import torch

from monai_trt.errors import NeedsPyTorch
from monai_trt.process import interrupts
from monai_trt.process.exclusive import exclusive
from monai_trt.process.isolation import compile_lock
from monai_trt.process.silence import silenced

Result = TypeVar("Result")


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Runs each job on a thread of its own, and returns their results. No other thread may call their modules.

    They start in order, and only one runs at a time, until a build of its own gives up the turn. So no two run PyTorch
    at once. They get this thread's grad mode, autocast and CUDA stream. After an error or Ctrl-C, the others end at
    their next safe point, and the first error is raised.
    """
    if len(jobs) < 2 or not _can_build():
        return [job() for job in jobs]
    stop, errors, modes = threading.Event(), list[BaseException](), _torch_modes()

    def run(job: Callable[[], Result], has_started: threading.Event) -> Result:
        try:
            interrupts.interrupt_on(stop)
            with exclusive(), modes():
                has_started.set()
                return job()
        except BaseException as error:
            errors.append(error)
            stop.set()
            raise
        finally:
            has_started.set()

    threads, futures = ThreadPoolExecutor(len(jobs)), []
    try:
        for job in jobs:
            futures.append(threads.submit(copy_context().run, run, job, has_started := threading.Event()))
            has_started.wait()
        wait(futures)
    finally:
        stop.set()
        threads.shutdown()
    if errors:
        raise errors[0]
    return [future.result() for future in futures]


def import_tracers() -> None:
    """Does the imports with which a first build begins. They take seconds, which other work can share."""
    with interrupts.deferred_in_imports(), silenced():
        compile_lock()


def _torch_modes() -> Callable[[], AbstractContextManager[None]]:
    """Makes contexts that give another thread the modes of this one."""
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    autocasts = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    stream = torch.cuda.current_stream() if torch.cuda.is_available() and torch.cuda.is_initialized() else None

    @contextmanager
    def modes() -> Iterator[None]:
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad), ExitStack() as stack:
            for kind, dtype in autocasts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return modes


def _can_build() -> bool:
    try:
        with exclusive():
            return True
    except NeedsPyTorch:  # a forked child, which can still load plans
        return False
