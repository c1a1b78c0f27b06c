"""Compiles a Triton kernel ahead of time. That needs no GPU, and the result runs without Triton."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, distribution
from multiprocessing.connection import Connection, Pipe
from typing import Any

from packaging.version import Version

from monai_trt.cache import memos
from monai_trt.errors import BuildError
from monai_trt.kernels import gpu, triton_worker
from monai_trt.kernels.nodes import Code, NoCompiler
from monai_trt.kernels.triton_worker import Job

_FIRST_RELEASES = {110: (3, 7), 121: (3, 6)}  # whose assembler knows these GPUs
_NEWEST = 121
_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-windows")
_MISSING = "not installed"

_pools: list["_Pool"] = []  # of the builds that are running


@cache
def version() -> str:
    """Triton's version, or "not installed". It is not imported, which would take a second."""
    for name in _DISTRIBUTIONS:
        with suppress(PackageNotFoundError):
            return distribution(name).version
    return _MISSING


def compiled(
    folder: str,
    function: str,
    arguments: dict[str, str],
    sizes: tuple[str, ...],
    constants: dict[str, Any],
    warps: int,
    stages: int,
) -> Callable[[], Code]:
    """Returns a function that compiles a `Job` for the current GPU, or takes its code from the cache."""
    # The driver compiles Ampere's PTX for any later GPU.
    target = (gpu.architecture(), "cubin") if _can_assemble(gpu.architecture(), version()) else (gpu.AMPERE, "ptx")
    return partial(_remembered, Job(folder, function, arguments, sizes, constants, warps, stages, *target))


@contextmanager
def workers() -> Iterator[None]:
    """Within the block, kernels compile in other processes if those can be started, and else in this one."""
    pool = None
    if hasattr(os, "fork") and version() != _MISSING and not getattr(sys, "frozen", False):
        with suppress(OSError):
            _pools.append(pool := _Pool())
    try:
        yield
    finally:
        if pool:
            _pools.remove(pool)
            pool.close()


def _remembered(job: Job) -> Code:
    shared_bytes, _, cubin = memos.remembered("kernels", [job, version()], partial(_compiled, job)).partition(b"\n")
    return Code(cubin, int(shared_bytes))


def _compiled(job: Job) -> bytes:
    answer = next((pool.answer(job) for pool in _pools[-1:]), None) or _answer_here(job)
    if isinstance(answer, str):
        raise BuildError(f"Triton could not compile {job.function} ({answer}).")
    return b"%d\n%b" % answer


def _answer_here(job: Job) -> tuple[int, bytes] | str:
    try:
        import triton  # noqa: F401

        triton_worker.source_in(job.folder)
    except Exception as error:
        raise NoCompiler(f"Triton cannot be used ({type(error).__name__}: {error}).") from error
    try:
        return triton_worker.compile_job(job)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


class _Pool:
    """One process that imports Triton at once, and forks a worker for each thread that asks."""

    def __init__(self) -> None:
        self._idle: list[Connection] = []
        self._requests, theirs = socket.socketpair()
        path = os.pathsep.join(map(str, sys.path))
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", triton_worker.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # which Ctrl-C does not reach
            )

    def answer(self, job: Job) -> tuple[int, bytes] | str | None:
        """Returns a job's result or its error, or None if a worker did not start or has died."""
        with suppress(EOFError, OSError):
            worker = self._worker()
            worker.send(tuple(job))
            answer = worker.recv()
            self._idle.append(worker)
            return answer
        return None

    def _worker(self) -> Connection:
        with suppress(IndexError):
            return self._idle.pop()
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._requests, [b"w"], [theirs.fileno()])
        return ours

    def close(self) -> None:
        """Ends all its processes."""
        with suppress(OSError):
            os.killpg(self._server.pid, signal.SIGKILL)
        self._server.wait()
        self._requests.close()
        self._idle.clear()


def _can_assemble(architecture: int, release: str) -> bool:
    """Whether Triton knows this GPU. It is asked beforehand, since an unknown one can abort the process."""
    first = _FIRST_RELEASES.get(architecture)
    return architecture <= _NEWEST and (not first or (release != _MISSING and Version(release).release >= first))
