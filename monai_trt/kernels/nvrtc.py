"""Compiles the CUDA sources under this folder. NVRTC comes with PyTorch, and needs no GPU."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib.resources import files
from typing import Any

import onnx_ir as ir

from monai_trt.errors import BuildError
from monai_trt.kernels import gpu
from monai_trt.kernels.neighbours import Curve
from monai_trt.kernels.nodes import NoCompiler


def compiled(sources: Sequence[str], dtype: ir.DataType | None, macros: Mapping[str, Any]) -> bytes:
    """`sources` are paths under this folder, without their suffix. Each macro gets its name in capitals."""
    half = '"f16"' if dtype == ir.DataType.FLOAT16 else '"bf16"'
    lines = [_definition(name, value) for name, value in {**macros, "half": half}.items()]
    lines += [(files(__package__) / f"{name}.cu").read_text() for name in ("common", *sources)]
    target = "90a" if gpu.architecture() == gpu.HOPPER else gpu.architecture()  # which has Hopper's own instructions
    return _compiled("\n".join(lines), sources[-1], f"--gpu-architecture=sm_{target}".encode())


def _definition(name: str, value: Any) -> str:
    if isinstance(value, Curve):
        return f"#define {name.upper()}(x) {value.name}(x, {float(value.slope)!r}f)"
    name, *parameters = name.partition("(")
    return f"#define {name.upper()}{''.join(parameters)} {int(value) if isinstance(value, bool) else value}"


@lru_cache(1024)
def _compiled(text: str, source: str, target: bytes) -> bytes:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:
        raise NoCompiler(f"NVRTC cannot be used ({type(error).__name__}: {error}).") from error

    def read(size_of: Any, copy: Any) -> bytes:
        copy(program, content := bytearray(size_of(program)[1]))
        return bytes(content)

    _, program = nvrtc.nvrtcCreateProgram(text.encode(), f"{source}.cu".encode(), 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [target])[0]:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise BuildError(f"NVRTC could not compile {source}.cu: {log}")
        return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
