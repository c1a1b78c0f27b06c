"""The kernel of stem.cu, for convolutions of images with fewer than eight channels, on any GPU from sm_80 on."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from monai_trt.kernels import nvrtc
from monai_trt.kernels.convolution.fusion import Fusion
from monai_trt.kernels.convolution.layer import Layer, Sizes, bytes_in_order
from monai_trt.kernels.convolution.variant import Schedule, Variant
from monai_trt.kernels.nodes import CHUNK, Code
from monai_trt.kernels.sizing import by_axis, divisor

_LINE = 16  # voxels of a line, and lines of a block
_WIDEST = 64, 32  # a narrow tile leaves registers for more blocks
_SHARED_BYTES = 42 * 1024  # a kernel may declare 48 KB, and its patch is rounded up


@dataclass(frozen=True)
class Stem(Variant):
    """A variant whose blocks are `depth` voxels deep."""

    depth: int

    function = "stem"

    def schedule(self, sizes: Sizes) -> Schedule:
        deep, down, across = (-(-size // side) for size, side in zip(sizes.result, self._box, strict=True))
        arguments = (
            by_axis(source=sizes.source, result=sizes.result) | divisor("down", down) | divisor("across", across)
        )
        return Schedule((deep * down * across, self.column_tiles), 128, 1, deep * down * across, arguments)

    def code(self) -> Callable[[], Code]:
        sources, macros = ["convolution/fusion", "convolution/stem"], self.constants() | {"box_z": self.depth}
        return nvrtc.compiled(sources, self.fusion.dtype, macros, self.size_names())

    def packed(self, layer: Layer) -> bytes:
        """Returns the weights as [tile][step][run][lane][8], with the terms in the order [input][z, y][x]."""
        geometry, outputs = layer.geometry, self.padded_outputs
        lines = layer.weights(outputs).reshape(-1, geometry.kernel[2], geometry.inputs, outputs).transpose(2, 0, 1, 3)
        terms = np.pad(lines, [(0, 0), (0, 0), (0, geometry.kernel[2] % 2), (0, 0)]).reshape(-1, outputs)
        terms = np.pad(terms, [(0, -len(terms) % 16), (0, 0)])
        split = terms.reshape(-1, 2, 4, 2, self.column_tiles, self.columns // 16, 4, 2, 2)
        return bytes_in_order(split.transpose(4, 0, 5, 6, 8, 2, 7, 1, 3))

    @property
    def shared_bytes(self) -> int:
        """At least what its patch, its table of terms and its moments take."""
        geometry = self.fusion.geometry
        axes = zip(self._box, geometry.stride, geometry.kernel, geometry.dilation, strict=True)
        deep, down, across = ((side - 1) * stride + (taps - 1) * dilation + 1 for side, stride, taps, dilation in axes)
        patch = geometry.inputs * deep * down * (across + 1) * (4 if geometry.stride[2] % 2 else 2)
        terms = 8 * geometry.inputs * math.prod(geometry.kernel[:2]) * -(-geometry.kernel[2] // 2)
        return patch + terms + 256 * (self.columns + 2) * self.fusion.gives_moments

    @property
    def _box(self) -> tuple[int, int, int]:
        return self.depth, _LINE // self.depth, _LINE


def variants(fusion: Fusion, sizes: Sizes) -> Iterator[Stem]:
    """Yields the variants for a fusion, the likeliest first."""
    geometry = fusion.geometry
    fits = (
        geometry.inputs < CHUNK
        and (geometry.phases, geometry.dilation[2]) == (1, 1)
        and not (geometry.is_depthwise or any(geometry.lead) or geometry.has_huge_source or geometry.has_huge_result)
        and not (fusion.before or fusion.second_inputs)
    )
    tile_counts = (math.ceil(geometry.outputs / most) for most in _WIDEST)
    widths = (16 * math.ceil(geometry.outputs / (16 * count)) for count in tile_counts)
    for columns in dict.fromkeys(widths) if fits else ():
        variant = Stem(fusion, columns, False, 4 if geometry.kernel[0] > 1 else 1)
        if variant.shared_bytes <= _SHARED_BYTES:
            yield variant
