"""Compiles a Triton kernel ahead of time. That needs no GPU, and the result runs without Triton."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, distribution
from typing import Any

from packaging.version import Version

from monai_trt.cache import memos
from monai_trt.errors import BuildError
from monai_trt.kernels import gpu, triton_worker
from monai_trt.kernels.nodes import Code, NoCompiler
from monai_trt.kernels.triton_pool import workers
from monai_trt.kernels.triton_worker import Job

_FIRST_RELEASES = {110: (3, 7), 121: (3, 6)}  # whose assembler knows these GPUs
_NEWEST = 121
_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-windows")
_MISSING = "not installed"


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
    job = Job(folder, function, arguments, sizes, constants, warps, stages, *target, target[0] >= gpu.HOPPER)
    return partial(_remembered, job)


def _remembered(job: Job) -> Code:
    shared_bytes, _, cubin = memos.remembered("kernels", [job, version()], partial(_compiled, job)).partition(b"\n")
    return Code(cubin, int(shared_bytes), job.waits)


def _compiled(job: Job) -> bytes:
    answer = workers.answer(job) or _answer_here(job)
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


def _can_assemble(architecture: int, release: str) -> bool:
    """Whether Triton knows this GPU. It is asked beforehand, since an unknown one can abort the process."""
    first = _FIRST_RELEASES.get(architecture)
    return architecture <= _NEWEST and (not first or (release != _MISSING and Version(release).release >= first))
