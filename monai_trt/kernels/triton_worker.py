"""Compiles Triton's kernels. As a program it forks a worker for each socket that it is sent.

Triton holds the interpreter for much of a compilation, so threads would take turns. This file imports nothing of our
package, which would bring in torch and take a new process many seconds.
"""

import importlib.util
import os
import socket
import sys
from collections import namedtuple
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple


class Job(NamedTuple):
    """`function` in the source.py of `folder` takes the arguments, then the sizes as `N`, and the constants as `S`."""

    folder: str
    function: str
    arguments: dict[str, str]
    sizes: tuple[str, ...]
    constants: dict[str, Any]
    warps: int
    stages: int
    architecture: int
    form: str  # "cubin" or "ptx"
    waits: bool  # as in `Code`


def compile_job(job: Job) -> tuple[int, bytes]:
    """Returns a kernel's bytes of shared memory, and its code."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.language import constexpr

    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(job.arguments.values()) if "*" in kind}
    signature = job.arguments | {"N": record(dict.fromkeys(job.sizes, "i32")), "S": "constexpr"}
    common = _module(Path("common.py"))
    given = job.constants | {"await_previous_kernel": common.on_hopper_and_later if job.waits else common.before_hopper}
    constants = {"S": record({name: constexpr(value) for name, value in given.items()})}
    source = triton.compiler.ASTSource(getattr(source_in(job.folder), job.function), signature, constants, aligned)
    options = {"num_warps": job.warps, "num_stages": job.stages, "enable_fp_fusion": True}
    built = triton.compile(source, GPUTarget("cuda", job.architecture, 32), options)
    return built.metadata.shared, built.asm["cubin"] if job.form == "cubin" else built.asm["ptx"].encode() + b"\0"


def source_in(folder: str) -> Any:
    """Returns the source.py of a folder of kernels, without importing its package."""
    return _module(Path(folder, "source.py"))


@cache
def _module(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"monai_trt_{path.parts[0]}", Path(__file__).parent / path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def record(fields: dict[str, Any]) -> Any:
    """Returns values under one name, which a kernel can hand to the functions that it calls."""
    make: Any = namedtuple
    return make("Record", fields)(*fields.values())


def _serve(requests: socket.socket) -> None:
    from triton.runtime.cache import triton_key

    triton_key()  # it hashes all of Triton, which no worker should repeat
    source_in("convolution")
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as jobs:
            if not os.fork():
                with suppress(BaseException):
                    _work(jobs)
                os._exit(0)


def _work(jobs: Connection) -> None:
    while True:
        job = Job(*jobs.recv())
        try:
            jobs.send(compile_job(job))
        except Exception as error:
            jobs.send(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _serve(socket.socket(fileno=sys.stdin.fileno()))
