"""A convolution of any form that the kernels can compute, read from its node.

A transposed one with stride s is, along each axis, s plain ones. Each of these phases gives every s-th voxel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, shape_of
from monai_trt.graph.phases import phase_weights
from monai_trt.graph.sizes import corners, known_factor
from monai_trt.kernels.nodes import CHUNK, MOST_VOXELS, suits_kernels
from monai_trt.kernels.sizing import Stored, by_axis
from monai_trt.options import Shape

_LARGEST_KERNEL = 16
_HUGE = 2**31  # elements, whose offsets need 64 bits
_ONES: Shape = (1, 1, 1)
_ZEROS: Shape = (0, 0, 0)


class Sizes(NamedTuple):
    """The sizes of one call of a convolution. A 2D image is one voxel deep."""

    samples: int
    source: Shape
    result: Shape
    grid: Shape  # the voxels of one phase


@dataclass(frozen=True)
class Geometry(Stored):
    """A convolution's channels and taps. Each tuple has an item for each of three axes."""

    inputs: int
    outputs: int
    kernel: Shape = _ONES  # of one phase
    stride: Shape = _ONES
    dilation: Shape = _ONES
    padding: Shape = _ZEROS  # before the first voxel. Phase r has (r + lead) // spread less
    spread: Shape = _ONES  # the number of phases
    lead: Shape = _ZEROS
    growth: Shape = _ZEROS  # result = (source * spread + growth) // stride
    is_depthwise: bool = False
    has_huge_source: bool = False  # one sample of it may have 2**31 elements
    has_huge_result: bool = False
    has_aligned_channels: bool = False  # in a result whose channels come first, 8 always divides the voxels

    def sizes(self, shape: Shape) -> Sizes:
        """Returns the sizes for a source of this shape."""
        source = (1, *shape[2:])[-3:]
        axes = zip(source, self.spread, self.growth, self.stride, strict=True)
        result = tuple((size * spread + growth) // stride for size, spread, growth, stride in axes)
        grid = tuple(-(-size // spread) for size, spread in zip(result, self.spread, strict=True))
        return Sizes(shape[0], source, result, grid)

    def takes(self, sizes: Sizes) -> bool:
        """Whether the kernels can count the voxels and elements of these sizes."""
        source, result = math.prod(sizes.source), math.prod(sizes.result)
        return (
            min(sizes.result) > 0
            and max(source, result) <= MOST_VOXELS
            and not (self.has_aligned_channels and result % CHUNK)
            and (self.has_huge_source or source * self.inputs < _HUGE)
            and (self.has_huge_result or result * self.outputs < _HUGE)
        )

    @property
    def taps(self) -> int:
        """The number of taps in the kernel of one phase."""
        return math.prod(self.kernel)

    @property
    def phases(self) -> int:
        """The number of phases, which is 1 unless the convolution is transposed."""
        return math.prod(self.spread)

    def elements(self, sizes: Sizes) -> tuple[int, int]:
        """Returns the numbers of elements in the source and the result."""
        samples, source, result, _ = sizes
        return samples * self.inputs * math.prod(source), samples * self.outputs * math.prod(result)

    def constants(self) -> dict[str, Any]:
        """Returns the fields that a kernel is compiled with, a tuple's items under names such as `stride_z`."""
        tuples = {name: getattr(self, name) for name in ("kernel", "stride", "dilation", "padding", "spread", "lead")}
        numbers = ("inputs", "outputs", "taps", "phases", "has_huge_source", "has_huge_result", "has_aligned_channels")
        is_pointwise = (self.kernel, self.stride, self.spread, self.padding, self.growth) == (
            *[_ONES] * 3,
            _ZEROS,
            _ZEROS,
        )
        return (
            by_axis(**tuples)
            | {name: getattr(self, name) for name in numbers}
            | {"is_pointwise": is_pointwise and self.lead == _ZEROS}
        )


@dataclass(frozen=True)
class Layer:
    """A convolution's input, geometry and constant weights."""

    source: ir.Value
    geometry: Geometry
    weight: ir.TensorProtocol
    bias: ir.TensorProtocol | None
    is_transposed: bool

    def weights(self, outputs: int) -> np.ndarray:
        """Returns [phase][tap][input][output], with zeros up to so many outputs. A depthwise one has one input."""
        geometry, array = self.geometry, self.weight.numpy()
        array = array if array.ndim == 5 else array[:, :, None]
        if self.is_transposed:
            phases = phase_weights(array if geometry.is_depthwise else array.swapaxes(0, 1), geometry.spread)
            array = np.roll(phases, [-lead for lead in geometry.lead], (0, 1, 2))
        array = array.reshape(geometry.phases, geometry.outputs, -1, geometry.taps).transpose(0, 3, 2, 1)
        return np.pad(array, [(0, 0)] * 3 + [(0, outputs - geometry.outputs)]) if outputs > geometry.outputs else array

    def biases(self, outputs: int) -> bytes:
        """Returns the bias in fp32, with zeros up to so many outputs."""
        bias = np.zeros(0) if self.bias is None else self.bias.numpy()
        return np.pad(bias.astype(np.float32), (0, outputs - len(bias))).tobytes()


def bytes_in_order(array: np.ndarray) -> bytes:
    """Returns an array's bytes. `tobytes` alone would gather them one by one, and hold up all other threads."""
    return np.ascontiguousarray(array).tobytes()


def layer_of(node: ir.Node) -> Layer | None:
    """Returns a node's layer, or None unless it is a convolution that the kernels can compute."""
    if not is_a(node, "Conv", "ConvTranspose"):
        return None
    source, weight, bias = (*node.inputs, None)[:3]
    weights, biases = constant(weight), constant(bias)
    if source is None or weights is None or (bias is not None and biases is None):
        return None
    geometry = geometry_of(node, weights.shape.numpy()[2:])
    return Layer(source, geometry, weights, biases, is_a(node, "ConvTranspose")) if geometry else None


def geometry_of(node: ir.Node, window: Sequence[int]) -> Geometry | None:
    """Returns the geometry of a convolution or a pooling, or None if the kernels cannot take it."""
    source, result, attributes = node.inputs[0], node.outputs[0], node.attributes
    if not (source and suits_kernels(source) and suits_kernels(result)) or "output_shape" in attributes:
        return None

    def by_zyx(values: Sequence[int], default: int) -> Shape:
        return (*[default] * 3, *values)[-3:]

    (_, inputs, *axes), outputs, groups = shape_of(source), shape_of(result)[1], attributes.get_int("group", 1)
    stride, dilation = (by_zyx(attributes.get_ints(name, []), 1) for name in ("strides", "dilations"))
    pads, taps = attributes.get_ints("pads", []), np.array(by_zyx(window, 1))
    before, after = by_zyx(pads[: len(axes)], 0), by_zyx(pads[len(axes) :], 0)
    if is_transposed := is_a(node, "ConvTranspose"):
        growth = taps + by_zyx(attributes.get_ints("output_padding", []), 0) - before - after - stride
        kernel = -(-taps // stride)
        placing = _whole(kernel), _ONES, dilation, _whole(kernel - 1), stride, before, _whole(growth)
    else:
        growth = (1 - taps) * dilation + before + after + stride - 1
        placing = _whole(taps), stride, dilation, before, _ONES, _ZEROS, _whole(growth)
    has_huge_source, has_huge_result = (
        max(math.prod(shape[1:]) for shape in corners(image)) >= _HUGE for image in (source, result)
    )
    is_aligned = outputs % CHUNK != 0 and math.prod(map(known_factor, shape_of(result)[2:])) % CHUNK == 0
    geometry = Geometry(inputs, outputs, *placing, groups > 1, has_huge_source, has_huge_result, is_aligned)
    fits = (
        len(axes) > 1
        and attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        and max(geometry.kernel) <= _LARGEST_KERNEL
        and (groups == 1 or groups == inputs == outputs)
        and (dilation == _ONES or not is_transposed)
    )
    return geometry if fits else None


def _whole(array: np.ndarray) -> Shape:
    return tuple(array.tolist())
