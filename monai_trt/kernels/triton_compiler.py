"""Compiles a Triton kernel ahead of time. That needs no GPU, and the result runs without Triton."""

import importlib
from collections import namedtuple
from typing import Any

import torch

from monai_trt.kernels.nodes import Kernel, NoCompiler


def architecture() -> int:
    """Of the current GPU, or else of an H100 or H200."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return 10 * major + minor


def compiled(
    folder: str,
    function: str,
    pointers: dict[str, str],
    constants: dict[str, Any],
    blocks: int,
    architecture: int,
    options: dict[str, int] | None = None,
) -> Kernel:
    """`function` is in the source.py of `folder`. It takes the pointers, and then the constants, dicts as records."""
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    try:
        import triton
        from triton.backends.compiler import GPUTarget

        kernel = getattr(importlib.import_module(f"{__package__}.{folder}.source"), function)
        constants = {name: record(value) if isinstance(value, dict) else value for name, value in constants.items()}
        source = triton.compiler.ASTSource(kernel, pointers | dict.fromkeys(constants, "constexpr"), constants, aligned)
        built = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    except Exception as error:
        raise NoCompiler(f"Triton cannot be used ({type(error).__name__}: {error}).") from error
    metadata = built.metadata
    return Kernel(metadata.name, (blocks, 1), 32 * metadata.num_warps, metadata.shared, built.asm["cubin"])


def record(fields: dict[str, Any]) -> Any:
    """Constants under one name, which a kernel can hand to the functions that it calls."""
    from triton.language import constexpr

    make: Any = namedtuple
    return make("Record", fields)(*map(constexpr, fields.values()))
