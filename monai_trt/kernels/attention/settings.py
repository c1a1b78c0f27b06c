"""What an attention kernel is compiled for."""

import math
from dataclasses import dataclass, replace
from functools import cache

from monai_trt.kernels import triton_compiler
from monai_trt.kernels.nodes import Kernel

BLOCK = 64  # tokens that the kernel takes at a time


@dataclass(frozen=True)
class AttentionSettings:
    heads: int
    queries: int
    keys: int
    size: int
    scale: float


def compiled(settings: AttentionSettings) -> Kernel:
    return _compiled(settings, triton_compiler.architecture())


@cache
def _compiled(settings: AttentionSettings, architecture: int) -> Kernel:
    pointers = {"query": "*fp16", "key": "*fp16", "value": "*bf16", "result": "*fp16"}
    sizes = {"queries": settings.queries, "keys": settings.keys, "size": settings.size, "block": BLOCK}
    constants = {"scale": settings.scale * math.log2(math.e), **sizes}
    blocks = settings.heads * settings.queries // BLOCK
    kernel = triton_compiler.compiled("attention", "attend", pointers, constants, blocks, architecture)
    return replace(kernel, channels_last=False)
