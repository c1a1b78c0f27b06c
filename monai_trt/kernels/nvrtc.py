"""Compiles the CUDA sources under this folder. NVRTC comes with PyTorch, and needs no GPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from importlib.resources import files
from typing import Any

import onnx_ir as ir

from monai_trt.cache import memos
from monai_trt.errors import BuildError
from monai_trt.kernels import gpu
from monai_trt.kernels.nodes import Code, NoCompiler


def compiled(
    sources: Sequence[str],
    dtype: ir.DataType | None,
    macros: Mapping[str, Any],
    sizes: Sequence[str] = (),
    shared_bytes: int = 0,
) -> Callable[[], Code]:
    """Returns a function that compiles the sources for the current GPU, or takes their code from the cache.

    `sources` are paths under this folder, without their suffix. Each macro gets its name in capitals, and
    `sizes` are the fields of the struct `Sizes`.
    """
    half = '"f16"' if dtype == ir.DataType.FLOAT16 else '"bf16"'
    lines = [_definition(name, value) for name, value in {**macros, "half": half}.items()]
    lines += ["struct Sizes {", *(f"alignas(8) int {name};" for name in sizes), "};"]  # a launch's slots have 8 bytes
    lines += map(_source, ("common", *sources))
    target = "90a" if gpu.architecture() == gpu.HOPPER else gpu.architecture()  # which has Hopper's own instructions
    job = "\n".join(lines), sources[-1], f"--gpu-architecture=sm_{target}".encode(), version()
    waits = gpu.architecture() >= gpu.HOPPER
    return lambda: Code(_remembered(*job), shared_bytes, waits)


@cache
def _source(name: str) -> str:
    return (files(__package__) / f"{name}.cu").read_text()


def _definition(name: str, value: Any) -> str:
    name, *parameters = name.partition("(")
    return f"#define {name.upper()}{''.join(parameters)} {int(value) if isinstance(value, bool) else value}"


def version() -> tuple[int, ...]:
    """Returns NVRTC's version. Raises NoCompiler if it or cuda-bindings is missing."""
    try:
        from cuda.bindings import nvrtc

        return nvrtc.nvrtcVersion()[1:]
    except Exception as error:
        raise NoCompiler(f"NVRTC cannot be used ({type(error).__name__}: {error}).") from error


@lru_cache(1024)
def _remembered(text: str, source: str, target: bytes, version: tuple[int, ...]) -> bytes:
    return memos.remembered("kernels", [text, target, version], partial(_compiled, text, source, target))


def _compiled(text: str, source: str, target: bytes) -> bytes:
    from cuda.bindings import nvrtc

    def read(size_of: Any, copy: Any) -> bytes:
        content = bytearray(size_of(program)[1])
        copy(program, content)
        return bytes(content)

    _, program = nvrtc.nvrtcCreateProgram(text.encode(), f"{source}.cu".encode(), 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [target])[0]:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise BuildError(f"NVRTC could not compile {source}.cu: {log}")
        return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
