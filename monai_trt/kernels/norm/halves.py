"""The two halves of a norm that a model spells out, as it must if the norm spans several calls.

One takes each channel's mean and mean square. The other multiplies by a scale and adds a shift, both in fp32.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import constant, constant_operand, is_a, only_reader, private_producer, shape_of
from monai_trt.kernels.neighbours import Activation, activation_after
from monai_trt.kernels.nodes import can_be_channels_last, suits_kernels
from monai_trt.kernels.norm.settings import THREADS
from monai_trt.kernels.tokens import for_each_channel


class ScaleAndShift(NamedTuple):
    """An image, with a scale and a shift for each channel, and for each sample unless they are constant."""

    source: ir.Value
    scale: ir.Value | np.ndarray
    shift: ir.Value | np.ndarray


def batch_norm(node: ir.Node | None) -> ScaleAndShift | None:
    """Returns a batch norm as a constant scale and shift, or None for any other node."""
    if node is None or not is_a(node, "BatchNormalization") or node.attributes.get_int("training_mode"):
        return None
    source, arrays = node.inputs[0], [constant(value) for value in node.inputs[1:]]
    if source is None or not suits_norms(source) or any(each is None for each in arrays):
        return None
    weight, bias, mean, variance = (each.numpy().astype(np.float32) for each in arrays if each is not None)
    with np.errstate(all="ignore"):  # as in PyTorch, a negative variance gives NaN
        scale = weight / np.sqrt(variance + np.float32(node.attributes.get_float("epsilon", 1e-5)))
        return ScaleAndShift(source, scale[None], (bias - mean * scale)[None])


def bias(node: ir.Node) -> ScaleAndShift | None:
    """Returns the sum of an image and a constant for each channel, which follows cuDNN, as a scale of one."""
    source, shift = for_each_channel(node, "Add", axis=1) or (None, None)
    if source is None or shift is None or not suits_norms(source):
        return None
    return ScaleAndShift(source, np.ones_like(shift)[None], shift[None])


def suits_norms(image: ir.Value) -> bool:
    """Whether the kernels of a norm can read and write this image."""
    return can_be_channels_last(image) and shape_of(image)[1] <= 8 * THREADS and suits_kernels(image)


def affine_before(value: ir.Value) -> tuple[ScaleAndShift, Activation] | None:
    """Matches an image that was widened, scaled, shifted, perhaps activated, and narrowed again, or returns None."""
    narrowing = private_producer(value)
    last = private_producer(narrowing.inputs[0]) if narrowing and is_a(narrowing, "Cast") else None
    for add in [last, *last.predecessors()] if last else []:
        activated, activation = activation_after(add.outputs[0])
        if activated.producer() is last and is_a(add, "Add") and (mul := private_producer(add.inputs[0])):
            cast = mul.inputs[0].producer() if is_a(mul, "Mul") and mul.inputs[0] else None
            source = cast.inputs[0] if cast and is_a(cast, "Cast") else None
            if source and source.dtype == value.dtype and can_be_channels_last(source):
                scale, shift = mul.inputs[1], add.inputs[1]
                if scale and shift and _is_per_channel(scale, source) and _is_per_channel(shift, source):
                    return ScaleAndShift(source, scale, shift), activation
    return None


def means_of(image: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    """Returns the nodes that give an image's mean and mean square, or None unless it has both."""
    if not suits_norms(image):
        return None
    for wide in (node.outputs[0] for node in image.consumers() if is_a(node, "Cast")):
        squares = (only_reader(node.outputs[0]) for node in wide.consumers() if _is_square(node))
        mean, mean_square = (next(filter(is_spatial_mean, nodes), None) for nodes in (wide.consumers(), squares))
        if (
            mean
            and mean_square
            and wide.dtype == ir.DataType.FLOAT
            and mean.outputs[0].shape == mean_square.outputs[0].shape
        ):
            return mean, mean_square
    return None


def _is_per_channel(value: ir.Value, image: ir.Value) -> bool:
    """Only an input of the model is sure to be there when the kernel runs, and to have a row for each sample."""
    batch, channels, *sizes = shape_of(image)
    has_shape = batch != ir.SymbolicDim(None) and shape_of(value) == [batch, channels, *[1] * len(sizes)]
    return value.is_graph_input() and value.dtype == ir.DataType.FLOAT and has_shape


def _is_square(node: ir.Node) -> bool:
    return is_a(node, "Pow") and constant_operand(node, 1) == 2


def is_spatial_mean(node: ir.Node | None) -> bool:
    """Whether a node takes the mean of each sample's and channel's voxels."""
    if node is None or not is_a(node, "ReduceMean") or not isinstance(axes := constant_operand(node, 1), list):
        return False
    rank = len(shape_of(node.inputs[0]))
    return rank > 2 and sorted(axis % rank for axis in axes) == [*range(2, rank)]
