"""What the three kernels of a norm are compiled for, and how they are launched."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import NormNode, shape_of
from monai_trt.kernels import nvrtc
from monai_trt.kernels.gpu import multiprocessors
from monai_trt.kernels.neighbours import Activation
from monai_trt.kernels.nodes import CHUNK, MOST_VOXELS, Kernel
from monai_trt.kernels.sizing import Launch, Shapes, Sizing, require, scale_step

THREADS = 256
_LONGEST_SUM = 128  # in fp32. Longer ones would lose a variance that is small beside the mean


@dataclass(frozen=True)
class NormaliseSettings:
    """The macros of normalise.cu."""

    first_chunks: int
    adds: bool
    adds_last: bool
    scales_addend: bool
    activation: Activation
    gives_joined: bool = False


@dataclass(frozen=True)
class OverRows(Sizing):
    """The launches of moments.cu and normalise.cu, whose blocks share out the voxels."""

    channels: int
    gives_moments: bool
    results: int = 1

    def launch(self, shapes: Shapes) -> Launch:
        (batch, _, *sizes), chunks = shapes[0], self.channels // CHUNK
        rows, lanes = math.prod(sizes), THREADS // chunks
        require(rows <= MOST_VOXELS and all(shape[2:] in ((), shapes[0][2:]) for shape in shapes), shapes)
        filling = 4 * multiprocessors() / max(batch, 1)
        blocks = math.ceil(max(min(filling, rows / lanes), rows / lanes / _LONGEST_SUM))
        result = (batch, blocks, self.channels, 2) if self.gives_moments else (batch, self.channels, *sizes)
        return Launch(
            (blocks, 1),
            chunks * lanes,
            {"rows": rows} | scale_step(() if self.gives_moments else shapes[2]),
            [result] * self.results,
        )


@dataclass(frozen=True)
class OverGroups(Sizing):
    """The launches of affine.cu. Its third input is an image, of which only the size counts."""

    groups: int
    result: tuple[int, ...]  # the shape of each result, after the batch

    def launch(self, shapes: Shapes) -> Launch:
        first, second, (batch, _, *sizes) = shapes
        partials = {"first_partials": first[1], "second_partials": second[1] if second else 0}
        threads = min(1024, 32 << (max(partials.values()) * (self.result[0] // self.groups) // 128).bit_length())
        return Launch((self.groups, 1), threads, partials | {"voxels": math.prod(sizes)}, [(batch, *self.result)] * 2)


def moments_kernel(image: ir.Value) -> Kernel:
    """Returns the kernel that gives partial sums of each channel's values and squares."""
    return _over_rows("moments", image)


def affine_kernel(norm: NormNode, first_channels: int) -> Kernel:
    """Returns the kernel that turns the moments into a scale and a shift."""
    weights = np.stack([norm.scale, norm.bias]).astype(np.float32).tobytes
    sizing = OverGroups(norm.groups, (len(norm.scale),))
    return Kernel("affine", sizing, _affine(sizing, first_channels, gives_means=False), weights, (norm.epsilon,))


def means_kernel(shape: list[int]) -> Kernel:
    """Returns the kernel that turns the moments into each channel's mean and mean square, of this shape."""
    sizing = OverGroups(shape[0], tuple(shape))
    return Kernel("affine", sizing, _affine(sizing, shape[0], gives_means=True), slopes=(0,))


def normalise_kernel(image: ir.Value, settings: NormaliseSettings) -> Kernel:
    """Returns the kernel that applies a scale and a shift, with the activation and the sum after them."""
    activation = settings.activation
    return _over_rows("normalise", image, activation.slope, **vars(settings) | {"activation": activation.name})


def _affine(sizing: OverGroups, first_channels: int, gives_means: bool) -> Any:
    channels = sizing.result[0]
    macros = {"first_channels": first_channels, "channels": channels, "members": channels // sizing.groups}
    sizes = ["first_partials", "second_partials", "voxels"]
    return nvrtc.compiled(["norm/affine"], None, macros | {"gives_means": gives_means}, sizes)


def _over_rows(function: str, image: ir.Value, *slopes: float, **macros: Any) -> Kernel:
    channels = shape_of(image)[1]
    macros |= {"chunks": channels // CHUNK, "lanes": THREADS // (channels // CHUNK)}
    code = nvrtc.compiled([f"norm/{function}"], image.dtype, macros, ["rows", "scale_step"])
    return Kernel(
        function, OverRows(channels, function == "moments", 1 + macros.get("gives_joined", 0)), code, slopes=slopes
    )
