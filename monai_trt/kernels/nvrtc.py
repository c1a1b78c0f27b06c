"""Compiles the CUDA sources under this folder. NVRTC comes with PyTorch, and needs no GPU."""

from functools import cache
from importlib.resources import files
from typing import Any

import torch

from monai_trt.errors import BuildError
from monai_trt.kernels.nodes import NoCompiler
from monai_trt.kernels.triton_compiler import architecture


def multiprocessors() -> int:
    """Of the current GPU, or else of an H100 or H200. A kernel is right for any number."""
    if not torch.cuda.is_available():
        return 132
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def compiled(source: str, **macros: float | str) -> bytes:
    """`source` is a path under this folder, without its suffix. Hopper's own instructions need the target sm_90a."""
    return _compiled(source, "90a" if architecture() == 90 else str(architecture()), **macros)


@cache
def _compiled(source: str, target: str, **macros: float | str) -> bytes:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:
        raise NoCompiler(f"NVRTC cannot be used ({type(error).__name__}: {error}).") from error

    def read(size_of: Any, copy: Any) -> bytes:
        copy(program, content := bytearray(size_of(program)[1]))
        return bytes(content)

    lines = [f"#define {name} {int(value) if isinstance(value, bool) else value}" for name, value in macros.items()]
    lines += [(files(__package__) / f"{name}.cu").read_text() for name in ("common", source)]
    _, program = nvrtc.nvrtcCreateProgram("\n".join(lines).encode(), f"{source}.cu".encode(), 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{target}".encode()])[0]:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise BuildError(f"NVRTC could not compile {source}.cu: {log}")
        return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
