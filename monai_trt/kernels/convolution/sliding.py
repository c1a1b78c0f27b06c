"""The kernel of sliding.cu, for depthwise convolutions, on any GPU from sm_80 on."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from monai_trt.kernels import nvrtc
from monai_trt.kernels.convolution.fusion import Fusion
from monai_trt.kernels.convolution.layer import Layer, Sizes
from monai_trt.kernels.convolution.variant import Schedule, Variant
from monai_trt.kernels.nodes import CHUNK, Code
from monai_trt.kernels.sizing import by_axis, divisor

_THREADS = 128
_LARGEST_KERNEL = 7  # its code is unrolled


@dataclass(frozen=True)
class Sliding(Variant):
    """A variant in which each thread computes `rows` by `strip` voxels of two channels."""

    rows: int
    strip: int

    function = "sliding"

    def schedule(self, sizes: Sizes) -> Schedule:
        planes, height, width = sizes.result
        bands, strips = -(-height // self.rows), -(-width // self.strip)
        blocks = -(-planes * bands * strips * self.columns // (2 * _THREADS))
        arguments = (
            by_axis(source=sizes.source, result=sizes.result) | divisor("bands", bands) | divisor("strips", strips)
        )
        return Schedule((blocks * self.column_tiles, 1), _THREADS, 1, blocks, arguments)

    def packed(self, layer: Layer) -> bytes:
        """Returns the weights as [tap][channel], in fp32."""
        return layer.weights(self.padded_outputs).astype(np.float32, order="C").tobytes()

    def code(self) -> Callable[[], Code]:
        constants = self.constants()
        names = [name for name in constants if name.startswith(("kernel", "padding", "stride"))]
        macros = {name: constants[name] for name in (*names, "outputs", "columns", "after", "gives_moments")}
        macros |= {"rows": self.rows, "strip": self.strip}
        return nvrtc.compiled(
            ["convolution/sliding"], self.fusion.dtype, macros | {"threads": _THREADS}, self.size_names()
        )


def variants(fusion: Fusion, sizes: Sizes) -> Iterator[Sliding]:
    """Yields the variants for a fusion, the likeliest first."""
    geometry = fusion.geometry
    fits = (
        geometry.is_depthwise
        and geometry.outputs % CHUNK == 0
        and max(geometry.kernel) <= _LARGEST_KERNEL
        and {*geometry.dilation, *geometry.spread} == {1}
        and max(geometry.stride) <= 2
        and not (any(geometry.lead) or geometry.has_huge_source or geometry.has_huge_result)
        and not (fusion.before or fusion.last)
    )
    if fits:
        strip = 7 if sizes.result[2] % 7 == 0 else 8  # images of 224 pixels have widths from 56 down to 7
        for rows in (2, 4) if sizes.result[1] % 4 in (1, 2) else (4, 2):
            yield Sliding(fusion, math.gcd(geometry.outputs, 64), False, rows, strip)
