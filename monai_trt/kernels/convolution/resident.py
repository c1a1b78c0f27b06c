"""The kernel of resident.cu, for 3x3x3 convolutions with few channels on Hopper."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from monai_trt.kernels.convolution import hopper
from monai_trt.kernels.convolution.fusion import Fusion
from monai_trt.kernels.convolution.layer import Layer, Sizes, bytes_in_order
from monai_trt.kernels.convolution.variant import Schedule, Variant
from monai_trt.kernels.gpu import multiprocessors
from monai_trt.kernels.hopper import SHARED_BYTES
from monai_trt.kernels.nodes import Code
from monai_trt.kernels.sizing import divisor, require

_PITCH = 101  # a plane's 100 places, and one more against bank conflicts
_MOST_INPUTS, _MOST_TILES = 128, 3  # each tile reads the source again
_LEAST_PLANES = 4  # for each warpgroup, which must first load the weights


@dataclass(frozen=True)
class Resident(Variant):
    """A variant that keeps all the weights of its tile in shared memory."""

    function = "resident"

    def schedule(self, sizes: Sizes) -> Schedule:
        (depth, height, width), blocks = sizes.source, self.blocks(sizes)
        require(height * width * self.fusion.geometry.inputs < 2**31, [sizes.source])
        arguments = divisor("depth", depth) | divisor("across", -(-width // 8)) | {"height": height, "width": width}
        arguments |= {"area": height * width, "voxels": depth * height * width}
        return Schedule((blocks, self.column_tiles), 128 * self.groups, 1, 4 * self.groups * blocks, arguments)

    def code(self) -> Callable[[], Code]:
        return hopper.compiled(self, 3 * self.columns, self.shared_bytes, groups=self.groups, pitch=_PITCH)

    def packed(self, layer: Layer) -> bytes:
        """Returns the weights as [tile][y, x][chunk][z][output][8]."""
        weights = layer.weights(self.padded_outputs).reshape(3, 9, -1, 8, self.column_tiles, self.columns)
        return bytes_in_order(weights.transpose(4, 1, 2, 0, 5, 3))

    @property
    def groups(self) -> int:
        """The number of warpgroups in a block. Wide tiles leave registers for two."""
        return 2 if self.columns > 32 else 3

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a block needs."""
        return 2 * self.fusion.geometry.inputs * (27 * self.columns + self.groups * _PITCH)

    def blocks(self, sizes: Sizes) -> int:
        """Returns the blocks for each sample and tile, so that few multiprocessors are idle in the last round."""
        return _blocks(self.column_tiles * max(sizes.samples, 1), multiprocessors())


@lru_cache(1024)
def _blocks(jobs: int, room: int) -> int:
    return max(range(1, max(room // jobs, 4) + 1), key=lambda blocks: blocks / math.ceil(blocks * jobs / room))


def variants(fusion: Fusion, sizes: Sizes) -> list[Resident]:
    """Returns the variant with the widest tile that fits, or none if this kernel does not suit the fusion."""
    geometry = fusion.geometry
    fits = (
        hopper.is_dense(fusion)
        and sizes.source == sizes.result
        and (geometry.kernel, geometry.padding, geometry.dilation, geometry.phases) == ((3,) * 3, (1,) * 3, (1,) * 3, 1)
        and geometry.lead == (0,) * 3
        and geometry.inputs <= _MOST_INPUTS
        and math.prod(sizes.source[1:]) * geometry.inputs < 2**31
        and (geometry.outputs % 8 == 0 or not (fusion.last or fusion.gives_moments))
    )
    tiles = (Resident(fusion, n, False) for n in range(48, 0, -8) if fits and -(-geometry.outputs // 8) * 8 % n == 0)
    widest = next((variant for variant in tiles if variant.shared_bytes <= SHARED_BYTES), None)
    if widest is None or widest.column_tiles > _MOST_TILES:
        return []
    return [widest] if math.prod(sizes.source) >= 64 * _LEAST_PLANES * widest.blocks(sizes) * widest.groups else []
