"""A convolution of any form that the kernels can compute, read from its node."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, is_image, shape_of

_MOST_ELEMENTS = 2**31 - 2**20  # of a sample: offsets have 32 bits, and a tile may overhang
_LARGEST_KERNEL = 15


@dataclass(frozen=True)
class Geometry:
    """All that decides how long it takes. Each tuple has an item for each spatial axis."""

    inputs: int
    outputs: int
    source: tuple[int, ...]
    result: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # before the first voxel
    is_depthwise: bool
    is_transposed: bool

    @property
    def operations(self) -> int:
        """For one sample."""
        products = math.prod(self.source if self.is_transposed else self.result) * math.prod(self.kernel) * self.outputs
        return 2 * products * (1 if self.is_depthwise else self.inputs)

    @property
    def elements(self) -> tuple[int, int]:
        """Of one sample's source and result."""
        return self.inputs * math.prod(self.source), self.outputs * math.prod(self.result)


@dataclass(frozen=True)
class Layer:
    source: ir.Value
    geometry: Geometry
    weight: np.ndarray  # outputs, inputs or 1, and the kernel's axes
    bias: np.ndarray | None


def layer_of(node: ir.Node) -> Layer | None:
    if not is_a(node, "Conv", "ConvTranspose") or "output_shape" in node.attributes:
        return None
    (source, weight, bias), result, attributes = (*node.inputs, None)[:3], node.outputs[0], node.attributes
    weights, biases = constant(weight), constant(bias)
    if source is None or weights is None or (bias is not None and biases is None):
        return None
    if not (is_image(source) and is_image(result)) or attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return None
    (_, inputs, *sizes), (_, outputs, *result_sizes) = shape_of(source), shape_of(result)
    groups, is_transposed, array, ones = (
        attributes.get_int("group", 1),
        node.op_type != "Conv",
        weights.numpy(),
        [1] * len(sizes),
    )
    geometry = Geometry(
        inputs,
        outputs,
        tuple(sizes),
        tuple(result_sizes),
        array.shape[2:],
        tuple(attributes.get_ints("strides", ones)),
        tuple(attributes.get_ints("dilations", ones)),
        tuple(attributes.get_ints("pads", [0] * len(sizes))[: len(sizes)]),
        groups > 1,
        is_transposed,
    )
    fits = len(sizes) > 1 and max(geometry.kernel) <= _LARGEST_KERNEL and min(geometry.elements) > 0
    if not fits or max(geometry.elements) > _MOST_ELEMENTS or (groups > 1 and not groups == inputs == outputs):
        return None
    array = array.swapaxes(0, 1) if is_transposed and groups == 1 else array
    return Layer(source, geometry, array, None if biases is None else biases.numpy())
