"""Recognises the nodes that the rewrites start from, by every attribute that decides what they compute."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

# The coordinate transformations of align_corners=False, and those that repeat each element, with their roundings.
_CENTRED = ("half_pixel", "pytorch_half_pixel")
_REPEATING = {
    *product(["asymmetric"], ["floor", "round_prefer_floor"]),
    *product(_CENTRED, ["round_prefer_floor", "round_prefer_ceil"]),
}

KERNEL_MARK = "monai_trt.kernel"  # in the metadata of a node that a kernel of ours may replace

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class ConvolutionNode:
    """The input and the constant weights of a convolution."""

    source: ir.Value
    weight: np.ndarray  # output channels first, even for a transposed one
    bias: np.ndarray | None


@dataclass(frozen=True)
class NormNode:
    """The input and the constant settings of an instance or group norm."""

    source: ir.Value
    groups: int
    scale: np.ndarray
    bias: np.ndarray
    epsilon: float


def is_a(node: ir.Node | None, *op_types: str) -> bool:
    """Whether a node is a standard one of any of these types."""
    return node is not None and not node.domain and node.op_type in op_types


def is_marked(node: ir.Node | None) -> bool:
    """Whether a node is marked for a kernel of ours."""
    return node is not None and KERNEL_MARK in node.metadata_props


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Returns the tensor of a constant value, and else None."""
    return None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)


def constant_operand(node: ir.Node, index: int) -> Any:
    """Returns a node's input as a number or a list, or None if it is missing or no constant."""
    tensor = constant(node.inputs[index]) if index < len(node.inputs) else None
    return None if tensor is None else tensor.numpy().tolist()


def shape_of(value: ir.Value | None) -> list[Any]:
    """Returns a value's sizes, or an empty list if they are unknown."""
    return list((value and value.shape) or ())


def only_reader(value: ir.Value) -> ir.Node | None:
    """Returns the node that is a value's only use, and else None. An output of the graph has none."""
    return value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def readers_past_casts(value: ir.Value) -> list[ir.Node]:
    """Returns the nodes that read a value, with each cast replaced by its own readers."""
    return [each for node in value.consumers() for each in (node.successors() if is_a(node, "Cast") else [node])]


def private_producer(value: ir.Value | None) -> ir.Node | None:
    """The node that gives a value with only one reader."""
    return value.producer() if value is not None and only_reader(value) else None


def has_subgraphs(graph: ir.Graph) -> bool:
    """Whether a graph has If or Loop. It then cannot be cut, since their bodies read more than their inputs."""
    return next(graph.subgraphs(), None) is not None


def unmasked_attention(node: ir.Node) -> list[ir.Value] | None:
    """The query, key and value, if the node has no other input and only its first output is used."""
    given = [value for value in node.inputs if value is not None]
    extras = any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:])
    return given if is_a(node, "Attention") and len(given) == 3 and not extras else None


def dense_convolution(node: ir.Node, op_type: str) -> ConvolutionNode | None:
    """The node, if it is a convolution of an image with constant weights, and without groups or dilation."""
    if not is_a(node, op_type):
        return None
    source, weight, bias = (*node.inputs, None)[:3]
    weights, biases = constant(weight), constant(bias)
    if source is None or not is_image(source) or weights is None or (bias is not None and biases is None):
        return None
    attributes = node.attributes
    if (
        {*attributes.get_ints("dilations", []), attributes.get_int("group", 1)} != {1}
        or attributes.get_string("auto_pad", "NOTSET") != "NOTSET"
        or "output_shape" in attributes
    ):
        return None
    array = weights.numpy().swapaxes(0, 1) if op_type == "ConvTranspose" else weights.numpy()
    return ConvolutionNode(source, array, None if biases is None else biases.numpy())


def normalisation(node: ir.Node | None) -> NormNode | None:
    """The node, if it is an instance or group norm of an image, with constant weights."""
    if node is None or not is_a(node, "InstanceNormalization", "GroupNormalization"):
        return None
    source, *given = node.inputs
    if source is None or not is_image(source):
        return None
    channels = shape_of(source)[1]
    affine = [tensor.numpy() for value in given if (tensor := constant(value)) is not None]
    if [array.shape for array in affine] != [(channels,)] * 2:  # before opset 21, they were a group's
        return None
    groups, epsilon = node.attributes.get_int("num_groups", channels), node.attributes.get_float("epsilon", 1e-5)
    return NormNode(source, groups, affine[0], affine[1], epsilon)


def doubled(node: ir.Node | None, mode: str) -> ir.Value | None:
    """The node's input, if it is a Resize in this mode that doubles every spatial size and nothing else."""
    if node is None or not is_a(node, "Resize"):
        return None
    source, _, scales = (*node.inputs, None, None)[:3]
    if source is None or not is_image(source):
        return None
    batch, channels, *sizes = shape_of(source)
    if scales is None:
        named = batch != ir.SymbolicDim(None)  # two unnamed sizes compare equal, and may differ
        result = shape_of(node.outputs[0])
        exact = named and result[:2] == [batch, channels] and all(map(_is_twice, result[2:], sizes))
    else:  # the shapes would not tell: a scale of 2.1 doubles a small size too, but samples elsewhere
        factors = constant(scales)
        exact = factors is not None and factors.numpy().tolist() == [1, 1, *[2] * len(sizes)]
    attributes = node.attributes
    transformation = attributes.get_string("coordinate_transformation_mode", "half_pixel")
    rounding = attributes.get_string("nearest_mode", "round_prefer_floor")
    matches = (
        exact
        and "axes" not in attributes
        and attributes.get_string("mode", "nearest") == mode
        and (transformation in _CENTRED if mode == "linear" else (transformation, rounding) in _REPEATING)
        and attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
        and not attributes.get_int("antialias", 0)
        and not attributes.get_int("exclude_outside", 0)
    )
    return source if matches else None


def _is_twice(large: Any, small: Any) -> bool:
    if isinstance(large, int) and isinstance(small, int):
        return large == 2 * small
    return ir.SymbolicDim(None) not in (large, small) and sympy.sympify(f"({large}) - 2 * ({small})") == 0


def upsampled_convolution(node: ir.Node, mode: str) -> ConvolutionNode | None:
    """The node, if it is a size-keeping convolution with kernel 3 after a doubling. Its source is the doubling's."""
    if not node.inputs or node.inputs[0] is None or (source := doubled(node.inputs[0].producer(), mode)) is None:
        return None
    if (found := dense_convolution(node, "Conv")) is None or set(found.weight.shape[2:]) != {3}:
        return None
    keeps_sizes = {*node.attributes.get_ints("strides", []), *node.attributes.get_ints("pads", [0])} == {1}
    return replace(found, source=source) if keeps_sizes else None


def is_image(value: ir.Value) -> bool:
    """Whether a value is a float tensor with a fixed number of channels, and one to three spatial axes."""
    shape = shape_of(value)
    return value.dtype in _FLOATS and 3 <= len(shape) <= 5 and isinstance(shape[1], int)


def to_tokens(rank: int) -> list[int]:
    """Returns the order of axes that moves an image's channels to the end."""
    return [0, *range(2, rank), 1]


def to_image(rank: int) -> list[int]:
    """Returns the order of axes that moves the channels of tokens to the second place."""
    return [0, rank - 1, *range(1, rank - 1)]


def is_transpose(node: ir.Node | None, order: list[int]) -> bool:
    """Whether a node puts the axes in this order."""
    return node is not None and is_a(node, "Transpose") and list(node.attributes.get_ints("perm", [])) == order


def has_fixed_sizes(image: ir.Value) -> bool:
    """Whether only an image's batch may vary."""
    return all(isinstance(size, int) for size in shape_of(image)[1:])
