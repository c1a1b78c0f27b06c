"""The kernel of sliding.cu, for depthwise convolutions of planes, on any GPU from sm_80 on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from monai_trt.kernels import nvrtc
from monai_trt.kernels.convolution.fusion import Fusion
from monai_trt.kernels.convolution.layer import Layer, Sizes
from monai_trt.kernels.convolution.variant import Schedule, Variant
from monai_trt.kernels.nodes import CHUNK, Code

_THREADS = 128
_LARGEST_KERNEL = 7  # its code is unrolled


@dataclass(frozen=True)
class Sliding(Variant):
    """A variant in which each thread computes `rows` by `strip` voxels of two channels."""

    rows: int
    strip: int

    function = "sliding"

    def schedule(self, sizes: Sizes) -> Schedule:
        (planes, source_y, source_x), (_, result_y, result_x) = sizes.source, sizes.result
        bands, strips = -(-result_y // self.rows), -(-result_x // self.strip)
        threads = planes * bands * strips * self.columns // 2
        arguments = {"planes": planes, "bands": bands, "strips": strips, "source_y": source_y, "source_x": source_x}
        arguments |= {"result_y": result_y, "result_x": result_x}
        return Schedule((-(-threads // _THREADS), 1), _THREADS, 1, 0, arguments)

    def packed(self, layer: Layer) -> bytes:
        """Returns the weights as [tap][channel], in fp32."""
        return layer.weights(self.columns).astype(np.float32, order="C").tobytes()

    def code(self) -> Callable[[], Code]:
        names, constants = ("outputs", "kernel_y", "kernel_x", "padding_y", "padding_x", "after"), self.constants()
        macros = {name: constants[name] for name in names} | {"rows": self.rows, "strip": self.strip}
        return nvrtc.compiled(
            ["convolution/sliding"], self.fusion.dtype, macros | {"threads": _THREADS}, self.size_names()
        )


def variants(fusion: Fusion, sizes: Sizes) -> Iterator[Sliding]:
    """Yields the variants for a fusion, the likeliest first."""
    geometry = fusion.geometry
    fits = (
        geometry.is_depthwise
        and geometry.outputs % CHUNK == 0
        and (geometry.kernel[0], geometry.padding[0], geometry.growth[0]) == (1, 0, 0)
        and max(geometry.kernel) <= _LARGEST_KERNEL
        and {*geometry.stride, *geometry.dilation, *geometry.spread} == {1}
        and not (any(geometry.lead) or geometry.has_huge_source or geometry.has_huge_result)
        and not (fusion.before or fusion.last or fusion.gives_moments)
    )
    if fits:
        strip = 7 if sizes.result[2] % 7 == 0 else 8  # images of 224 pixels have widths from 56 down to 7
        for rows in (2, 4) if sizes.result[1] % 4 in (1, 2) else (4, 2):
            yield Sliding(fusion, geometry.outputs, False, rows, strip)
