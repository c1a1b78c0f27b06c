"""The Triton kernels of source.py, which take any convolution on any GPU from sm_80 on."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from monai_trt.kernels import triton_compiler
from monai_trt.kernels.convolution.fusion import Fusion, Region
from monai_trt.kernels.convolution.layer import Geometry, Layer, Sizes, bytes_in_order
from monai_trt.kernels.convolution.variant import Schedule, Variant
from monai_trt.kernels.gpu import multiprocessors
from monai_trt.kernels.nodes import HALVES, Code, Kernel
from monai_trt.kernels.sizing import Launch, Shapes, by_axis, divisor

_LEAST_STEPS = 6  # of a split


@dataclass(frozen=True)
class Tiled(Variant):
    """A variant in which each Triton program computes a tile of voxels by channels."""

    rows: int  # voxels of a block
    depth: int = 1  # terms of a sum at a time
    warps: int = 4
    stages: int = 1

    @property
    def function(self) -> str:
        return "depthwise" if self.fusion.geometry.is_depthwise else "dense"

    def schedule(self, sizes: Sizes) -> Schedule:
        tiles = -(-math.prod(sizes.grid) // self.rows) * self.fusion.geometry.phases
        blocks = tiles * self.column_tiles
        filling = 2 * multiprocessors() // max(sizes.samples * blocks, 1)
        splits = max(min(filling, sum(self.steps) // _LEAST_STEPS), 1) if self.is_split else 1
        arguments = by_axis(source=sizes.source, result=sizes.result) | divisor("splits", splits)
        arguments |= divisor("grid_y", sizes.grid[1]) | divisor("grid_x", sizes.grid[2])
        arguments |= {"source_voxels": math.prod(sizes.source), "result_voxels": math.prod(sizes.result)}
        return Schedule((blocks, splits), 32 * self.warps, splits, tiles, arguments)

    @property
    def steps(self) -> list[int]:
        """The number of steps of a sum over each source."""
        return [-(-self.fusion.geometry.taps * share // self.depth) for share in self.fusion.shares]

    def packed(self, layer: Layer) -> bytes:
        """Returns the weights as [phase][source][tap][input][output]."""
        weights = layer.weights(self.padded_outputs)
        if not layer.geometry.is_depthwise:
            shares = zip(np.split(weights, self.fusion.shares[:1], 2), self.steps, strict=True)
            weights = np.concatenate([_in_rows(share, steps * self.depth) for share, steps in shares], 1)
        return bytes_in_order(weights)

    def code(self) -> Callable[[], Code]:
        half = f"*{HALVES[self.fusion.dtype]}"
        wide = {"scale", "shift", "moments", "source" if self.function == "finish" else "result" * self.is_split}
        names = ["source", "second", "scale", "shift", "addend", "result", "moments", "weights"]
        arguments = {name: "*fp32" if name in wide else half for name in names}
        arguments |= {f"{name}_slope": "fp32" for name in self.fusion.activations}
        return triton_compiler.compiled(
            "convolution", self.function, arguments, self.size_names(), self.constants(), self.warps, self.stages
        )

    def constants(self) -> dict[str, Any]:
        steps = dict(zip(("first_steps", "second_steps"), self.steps, strict=True))
        return super().constants() | steps | {"rows": self.rows, "depth": self.depth}


@dataclass(frozen=True)
class Finish(Tiled):
    """Adds up the splits of another variant, and does what follows the sums. Its inputs are one split's channels."""

    function = "finish"

    @classmethod
    def of(cls, split: Variant) -> "Finish":
        """Returns the variant that finishes the sums of `split`."""
        columns, whole = math.gcd(split.columns, 32), split.fusion.geometry
        geometry = Geometry(
            split.padded_outputs, whole.outputs, has_huge_source=True, has_huge_result=whole.has_huge_result
        )
        return cls(
            replace(split.fusion, geometry=geometry, second_inputs=0, before=None), columns, False, 1024 // columns
        )

    def launch(self, shapes: Shapes) -> Launch:
        launch = super().launch(shapes)
        return launch._replace(sizes=launch.sizes | {"splits": shapes[0][1] // self.fusion.geometry.inputs})

    def packed(self, layer: Layer) -> bytes:
        return b""

    def kernel(self, region: Region) -> Kernel:
        """Launched early, its blocks crowd onto the few idle multiprocessors, where moments take twice as long."""
        return replace(super().kernel(region), may_start_early=not self.fusion.gives_moments)


def variants(fusion: Fusion, sizes: Sizes) -> Iterator[Tiled]:
    """Yields the variants for a fusion. The likeliest comes first, since each takes a second to compile."""
    geometry = fusion.geometry
    if fusion.before and (geometry.taps > 1 or geometry.is_depthwise):  # it would repeat the norm for each tap
        return
    columns = min(_power_of_two(geometry.outputs), 128)
    if geometry.is_depthwise:
        columns = min(columns, 64)
        for size, warps in [(4096, 4), (2048, 4), (8192, 8)]:
            yield Tiled(fusion, columns, False, size // columns, warps=warps)
        return
    terms = geometry.taps * max(fusion.shares)
    for rows, width, depth, warps, stages in _tiles(fusion, sizes, columns):
        variant = Tiled(fusion, min(width, columns), True, rows, min(depth, _power_of_two(terms)), warps, stages)
        yield replace(variant, is_split=variant.schedule(sizes).splits > 1)


def _tiles(fusion: Fusion, sizes: Sizes, columns: int) -> list[tuple[int, int, int, int, int]]:
    """Rows, columns, depth, warps and stages."""
    if any(share % 8 for share in fusion.shares):  # each value is gathered by itself
        return [(128, 64, 32, 4, 2), (128, 64, 16, 4, 1), (256, 64, 16, 4, 2)]
    if fusion.geometry.elements(sizes)[1] < 128 * columns * multiprocessors():
        narrow, wide = (64, 64, 64, 4, 4), (128, 128, 64, 4, 3)
        return [wide, narrow] if fusion.geometry.taps * fusion.geometry.inputs > 6000 else [narrow, wide]
    if fusion.geometry.taps * fusion.geometry.inputs <= 512:  # memory holds it up
        return [(128, 64, 32, 4, 3), (128, 128, 64, 8, 3), (64, 128, 32, 4, 2)]
    if columns == 128:
        return [(128, 128, 64, 4, 3), (256, 128, 64, 8, 3), (128, 64, 64, 4, 3), (128, 128, 32, 4, 4)]
    return [(128, 64, 64, 4, 3), (256, 64, 32, 4, 3), (128, 64, 32, 4, 4)]


def _power_of_two(count: int) -> int:
    return max(1 << (count - 1).bit_length(), 16)


def _in_rows(weights: np.ndarray, rows: int) -> np.ndarray:
    phases, taps, inputs, outputs = weights.shape
    return np.pad(weights.reshape(phases, taps * inputs, outputs), [(0, 0), (0, rows - taps * inputs), (0, 0)])
