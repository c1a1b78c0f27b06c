"""What an attention kernel is compiled for, and how it is launched."""

import math
from dataclasses import dataclass

from monai_trt.kernels import triton_compiler
from monai_trt.kernels.nodes import Kernel
from monai_trt.kernels.sizing import Launch, Shapes, Sizing, require

MOST_VALUES = 2**31 - 2**20  # of one head, whose offsets have 32 bits
_TILES = [(64, 64, 4, 3), (128, 64, 4, 3), (64, 128, 4, 2), (128, 64, 8, 3)]


@dataclass(frozen=True)
class AttentionSettings(Sizing):
    """The size of a head, and the tiles in which a kernel computes it."""

    size: int
    rows: int  # queries of a block
    step: int  # keys at a time
    warps: int
    stages: int

    def launch(self, shapes: Shapes) -> Launch:
        query, key, value = shapes
        require(query[:2] == key[:2] and key == value and 0 < key[2] * self.size < MOST_VALUES, shapes)
        sizes = {"queries": query[2], "keys": key[2]}
        return Launch((-(-query[2] // self.rows), query[1]), 32 * self.warps, sizes, [query])

    def kernel(self, scale: float) -> Kernel:
        """Returns the kernel for scores that are multiplied by `scale`."""
        arguments = {"query": "*fp16", "key": "*fp16", "value": "*bf16", "result": "*fp16"}
        arguments |= {"no_weights": "*fp16", "scale": "fp32"}
        constants, sizes = {"size": self.size, "rows": self.rows, "step": self.step}, ("queries", "keys")
        code = triton_compiler.compiled("attention", "attend", arguments, sizes, constants, self.warps, self.stages)
        return Kernel("attend", self, code, slopes=(scale * math.log2(math.e),), channels_last=False)


def variants(size: int) -> list[AttentionSettings]:
    """Returns the settings that are timed for heads of this size."""
    return [AttentionSettings(size, *tiles) for tiles in _TILES]
