"""The processes in which Triton compiles during a build. One imports it, and forks a worker for each thread."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

from monai_trt.kernels import triton_worker
from monai_trt.process.forks import after_fork
from monai_trt.process.locks import Lock

_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "TRITON_DISABLE_LINE_INFO": "1"}


class Pool:
    """Workers that last as long as any thread is within `open`."""

    def __init__(self) -> None:
        self._lock = Lock()
        self.forget()

    def forget(self) -> None:
        """Lets go of the workers, without ending them."""
        self._users = 0
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: list[Connection] = []

    @contextmanager
    def open(self) -> Iterator[None]:
        """Allows workers within the block. They start with `start`, or with the first job."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users = max(self._users - 1, 0)
                if not self._users and self._server:
                    self._end(*self._server)

    def start(self) -> socket.socket | None:
        """Starts importing Triton, which takes seconds. Returns the server's socket, or None if there can be none."""
        with self._lock, suppress(OSError):
            if self._users and not self._server and hasattr(os, "fork") and not getattr(sys, "frozen", False):
                self._server = _new_server()
            return self._server[1] if self._server else None
        return None

    def answer(self, job: triton_worker.Job) -> tuple[int, bytes] | str | None:
        """Returns a job's result or its error, or None if a worker did not start or has died."""
        idle = self._idle
        with suppress(EOFError, OSError):
            if (worker := self._worker()) is not None:
                worker.send(tuple(job))
                answer = worker.recv()
                idle.append(worker)
                return answer
        return None

    def _worker(self) -> Connection | None:
        with suppress(IndexError):
            return self._idle.pop()
        if (requests := self.start()) is None:
            return None
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(requests, [b"w"], [theirs.fileno()])
        return ours

    def _end(self, server: subprocess.Popen[bytes], requests: socket.socket) -> None:
        self.forget()
        with suppress(OSError):
            os.killpg(server.pid, signal.SIGKILL)
        requests.close()
        server.wait()


def _new_server() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    environment = os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with theirs:
        command, nowhere = [sys.executable, "-P", triton_worker.__file__], subprocess.DEVNULL
        # In a group of its own, which Ctrl-C does not reach.
        return subprocess.Popen(
            command, stdin=theirs.fileno(), stdout=nowhere, stderr=nowhere, env=environment, process_group=0
        ), ours


workers = Pool()
after_fork(workers.forget)
