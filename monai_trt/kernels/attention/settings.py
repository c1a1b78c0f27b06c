"""What an attention kernel is compiled for."""

import math
from dataclasses import dataclass
from functools import cache

from monai_trt.kernels.nodes import Kernel, NoCompiler

BLOCK = 64  # tokens that the kernel takes at a time


@dataclass(frozen=True)
class AttentionSettings:
    heads: int
    queries: int
    keys: int
    size: int
    scale: float


@cache
def compiled(settings: AttentionSettings) -> Kernel:
    pointers = {"query": "*fp16", "key": "*fp16", "value": "*bf16", "result": "*fp16"}
    sizes = {"queries": settings.queries, "keys": settings.keys, "size": settings.size, "block": BLOCK}
    constants = {"scale": settings.scale * math.log2(math.e), **sizes}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    try:
        import triton
        from triton.backends.compiler import GPUTarget

        from monai_trt.kernels.attention.source import attend

        source = triton.compiler.ASTSource(attend, pointers | dict.fromkeys(constants, "constexpr"), constants, aligned)
        built = triton.compile(source, GPUTarget("cuda", 90, 32))
        blocks, threads = (settings.heads * settings.queries // BLOCK, 1), 32 * built.metadata.num_warps
        return Kernel(
            built.metadata.name, blocks, threads, built.metadata.shared, built.asm["cubin"], channels_last=False
        )
    except Exception as error:
        raise NoCompiler(f"Triton cannot be used ({type(error).__name__}: {error}).") from error
