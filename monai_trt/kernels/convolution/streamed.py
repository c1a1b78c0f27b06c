"""The kernel of streamed.cu, for dense convolutions with stride 1 on Hopper."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from operator import methodcaller

import numpy as np

from monai_trt.kernels.convolution import hopper
from monai_trt.kernels.convolution.fusion import Fusion
from monai_trt.kernels.convolution.layer import Geometry, Layer, Sizes, bytes_in_order
from monai_trt.kernels.convolution.variant import Schedule, Variant
from monai_trt.kernels.gpu import multiprocessors
from monai_trt.kernels.hopper import SHARED_BYTES
from monai_trt.kernels.nodes import Code
from monai_trt.kernels.sizing import by_axis, divisor

_TILES = [(128, 4), (96, 4), (64, 8), (32, 8), (128, 2), (64, 4), (32, 4), (64, 2), (32, 2)]  # columns and squares
_LEAST_SLABS, _MOST_SLABS = 3, 12
_BARRIER_BYTES = 256
_TRIED = 3


@dataclass(frozen=True)
class Streamed(Variant):
    """A variant that streams slabs of weights through shared memory, for one box of voxels at a time."""

    box: tuple[int, ...]  # in squares of 8 by 8 voxels
    depth: int  # input channels at a time
    is_swapped: bool = False  # its 64 columns are the rows of the products
    joins_phases: bool = False  # as the columns of its one tile

    function = "streamed"

    def schedule(self, sizes: Sizes) -> Schedule:
        deep, down, across = self._boxes(sizes)
        blocks, splits = self._rounds_and_blocks(sizes)[1], self.splits(sizes)
        arguments = (
            by_axis(source=sizes.source, result=sizes.result) | divisor("down", down) | divisor("across", across)
        )
        arguments |= divisor("splits", splits) | {"boxes": deep * down * across}
        arguments |= {"source_voxels": math.prod(sizes.source), "result_voxels": math.prod(sizes.result)}
        return Schedule((blocks, self._shares * splits), 512, splits, 8 * blocks * self._geometry.phases, arguments)

    def code(self) -> Callable[[], Code]:
        slabs = min(self.room_for_slabs, _MOST_SLABS)
        macros = by_axis(box=self.box) | {"depth": self.depth, "pitch": self._pitch, "slabs": slabs}
        stack = 2 * self.is_swapped  # four would need more registers than a thread starts with
        macros |= {"stack": stack, "joined": self.columns // self.fusion.geometry.phases * self.joins_phases}
        if self.joins_phases:
            geometry = self._geometry
            macros |= by_axis(kernel=geometry.kernel, padding=geometry.padding, lead=geometry.lead) | {"phases": 1}
        return hopper.compiled(self, 64 * stack or self.columns, self._fixed_bytes + slabs * self._slab_bytes, **macros)

    def packed(self, layer: Layer) -> bytes:
        """Returns the weights as [phase][tile][stage][z, y][x][chunk][column][8]."""
        weights = self._joined(layer) if self.joins_phases else layer.weights(self.padded_outputs)
        run = (4, 2, 2) if self.is_swapped else (4, 4, 2)  # the channels as [lane][which of its pairs][2]
        sizes = *weights.shape[:2], -1, self.depth // 8, 8, self.column_tiles, self.columns // math.prod(run), *run
        return bytes_in_order(weights.reshape(sizes).transpose(0, 5, 2, 1, 3, 6, 8, 7, 9, 4))

    def _joined(self, layer: Layer) -> np.ndarray:
        """Returns [1][tap][input][phase, output], with each phase's taps at their place in the window of all."""
        geometry, whole = layer.geometry, self._geometry.kernel
        weights = layer.weights(self.columns // geometry.phases)
        placed = []
        for own, phase in zip(weights, np.ndindex(*geometry.spread), strict=True):
            starts = (np.add(phase, geometry.lead) // geometry.spread) - np.floor_divide(geometry.lead, geometry.spread)
            widths = zip(starts, np.subtract(whole, geometry.kernel) - starts, strict=True)
            placed.append(np.pad(own.reshape(*geometry.kernel, -1), [*widths, (0, 0)]).reshape(-1, *own.shape[1:]))
        return np.concatenate(placed, -1)[None]

    @property
    def _geometry(self) -> Geometry:
        """That of a block's work, which with joined phases is a plain convolution."""
        geometry = self.fusion.geometry
        if not self.joins_phases:
            return geometry
        axes = list(zip(geometry.kernel, geometry.padding, geometry.lead, geometry.spread, strict=True))
        kernel = tuple(taps + (lead % spread > 0) for taps, _, lead, spread in axes)
        padding = tuple(padding - lead // spread for _, padding, lead, spread in axes)
        return replace(geometry, kernel=kernel, padding=padding, lead=(0, 0, 0), spread=(1, 1, 1))

    @property
    def room_for_slabs(self) -> int:
        """The number of slabs of weights that fit in shared memory."""
        return (SHARED_BYTES - self._fixed_bytes) // self._slab_bytes

    def splits(self, sizes: Sizes) -> int:
        """Returns the number of splits, with which one round of blocks fills the GPU."""
        blocks = math.prod(self._boxes(sizes)) * self._shares * max(sizes.samples, 1)
        return max(min(multiprocessors() // blocks, self._geometry.inputs // self.depth), 1) if self.is_split else 1

    def cycles(self, sizes: Sizes) -> float:
        """Returns a guess at the time, to choose the few that are timed. Matmuls, patches or weights set the pace."""
        geometry, squares = self._geometry, math.prod(self.box)
        square = max(self.columns / 2, 0 if self.is_swapped else 20 + self.columns / 4)
        matmuls = geometry.taps * squares * square / 16
        channel = max(matmuls, self._places / 4, geometry.taps * self.columns / 12) + self._places / 20
        box = (
            channel * self.depth * -(-geometry.inputs // self.depth // self.splits(sizes)) + 4 * squares * self.columns
        )
        return self._rounds_and_blocks(sizes)[0] * box + 8000 * self.is_split

    def _boxes(self, sizes: Sizes) -> list[int]:
        """Along each axis of one phase."""
        sides = self.box[0], 8 * self.box[1], 8 * self.box[2]
        return [-(-size // side) for size, side in zip(sizes.grid, sides, strict=True)]

    @property
    def _places(self) -> int:
        geometry, sides = self._geometry, (self.box[0], 8 * self.box[1], 8 * self.box[2])
        return math.prod(n + (k - 1) * d for n, k, d in zip(sides, geometry.kernel, geometry.dilation, strict=True))

    @property
    def _pitch(self) -> int:
        """A pitch with which eight neighbouring threads store into different banks."""
        return self._places + (64 // self.depth - self._places) % 8

    @property
    def _fixed_bytes(self) -> int:
        return 4 * self.depth * self._pitch + _BARRIER_BYTES

    @property
    def _slab_bytes(self) -> int:
        return 2 * self._geometry.kernel[2] * self.depth * self.columns

    @property
    def _shares(self) -> int:
        return self.column_tiles * self._geometry.phases

    def _rounds_and_blocks(self, sizes: Sizes) -> tuple[float, int]:
        jobs = self._shares * self.splits(sizes) * sizes.samples
        return _rounds_and_blocks(math.prod(self._boxes(sizes)), jobs, multiprocessors())


@lru_cache(1024)
def _rounds_and_blocks(boxes: int, jobs: int, room: int) -> tuple[float, int]:
    """The fewest rounds. A multiprocessor takes one block at a time, and starting one costs part of a box."""
    counts = range(1, min(boxes, room) + 1)
    return min((-(-blocks * jobs // room) * (-(-boxes // blocks) + 0.2), blocks) for blocks in counts)


def variants(fusion: Fusion, sizes: Sizes) -> list[Streamed]:
    """Returns the few variants that are likely fastest, or none if this kernel does not suit the fusion."""
    if not hopper.is_dense(fusion) or fusion.geometry.taps == 1:
        return []
    cycles = methodcaller("cycles", sizes)
    groups = [list(_of_tile(fusion, sizes, *tile)) for tile in _TILES]
    whole = [each for group in groups for each in group if not each.is_split]
    groups += [list(filter(None, map(change, whole))) for change in (_swapped, _with_joined_phases)]
    return sorted((min(group, key=cycles) for group in groups if group), key=cycles)[:_TRIED]


def swapped_variants(fusion: Fusion, sizes: Sizes) -> list[Streamed]:
    """Returns the likeliest variant if it is swapped, since it is then likely to beat every other kernel."""
    return [variant for variant in variants(fusion, sizes)[:1] if variant.is_swapped]


def _swapped(variant: Streamed) -> Streamed | None:
    """A warpgroup's squares must lie below each other in pairs."""
    fits = variant.columns == 64 and variant.fusion.geometry.outputs % 64 == 0 and math.prod(variant.box) == 8
    return replace(variant, is_swapped=True) if fits and variant.box[1] > 1 and variant.box[2] == 1 else None


def _with_joined_phases(variant: Streamed) -> Streamed | None:
    geometry, joined = variant.fusion.geometry, replace(variant, joins_phases=True)
    fits = geometry.phases > 1 and variant.columns == geometry.phases * (geometry.outputs + -geometry.outputs % 8)
    return joined if fits and joined.room_for_slabs >= _LEAST_SLABS else None


def _of_tile(fusion: Fusion, sizes: Sizes, columns: int, squares: int) -> Iterator[Streamed]:
    for box in (box for box in product([1, 2, 4, 8], repeat=3) if math.prod(box) == squares):
        depths = (Streamed(fusion, columns, False, box, n) for n in (32, 16) if not any(m % n for m in fusion.shares))
        if whole := next((variant for variant in depths if variant.room_for_slabs >= _LEAST_SLABS), None):
            yield whole
            if (split := replace(whole, is_split=True)).splits(sizes) > 1:
                yield split
