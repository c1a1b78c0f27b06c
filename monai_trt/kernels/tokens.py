"""Tokens are tensors of any rank whose last axis has the channels. These are the nodes around their layers."""

import math
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, only_reader, private_producer, shape_of
from monai_trt.graph.sizes import corners
from monai_trt.graph.strides import RESHAPES
from monai_trt.kernels.nodes import CHUNK, HALVES, LARGEST_GRID, MOST_VOXELS, kernel_of


class ScaledSum(NamedTuple):
    """result = term * scale + addend, with a scale in fp32 for each channel."""

    term: ir.Value
    scale: np.ndarray
    addend: ir.Value
    result: ir.Value


def are_tokens(value: ir.Value) -> bool:
    """Whether a value is in half precision, with channels in multiples of 8, and within the kernels' limits."""
    shapes, width = corners(value), (None, *shape_of(value))[-1]
    if value.dtype not in HALVES or not shapes or not isinstance(width, int) or constant(value) is not None:
        return False
    fits = all(
        math.prod(shape[:-1]) <= MOST_VOXELS and (len(shape) == 2 or shape[0] <= LARGEST_GRID) for shape in shapes
    )
    return fits and len(shapes[1]) > 1 and width % CHUNK == 0 and 0 not in shapes[1]


def keeps_channels(node: ir.Node) -> bool:
    """Whether a node reshapes only the voxels of an image."""
    if not is_a(node, *RESHAPES) or (source := node.inputs[0]) is None:
        return False
    return [shape[:2] for shape in corners(source)] == [shape[:2] for shape in corners(node.outputs[0])]


def origin(value: ir.Value) -> ir.Value:
    """Returns the value of which this one is a reshape or a transpose, or else itself."""
    node = value.producer()
    return origin(node.inputs[0]) if node and is_a(node, "Transpose", *RESHAPES) and node.inputs[0] else value


def is_from_a_kernel(value: ir.Value) -> bool:
    """Whether a kernel gives this value, perhaps in another shape."""
    return kernel_of(origin(value).producer()) is not None


def before_widening(value: ir.Value) -> ir.Value:
    """Returns the value in half precision that was cast to give this one, or else itself."""
    node = value.producer()
    source = node.inputs[0] if node and is_a(node, "Cast") and value.dtype == ir.DataType.FLOAT else None
    return source if source and source.dtype in HALVES else value


def after_narrowing(value: ir.Value) -> ir.Value:
    """Returns the cast to half precision that alone reads a value in fp32, or else the value."""
    reader = only_reader(value) if value.dtype == ir.DataType.FLOAT else None
    return reader.outputs[0] if reader and is_a(reader, "Cast") and reader.outputs[0].dtype in HALVES else value


def for_each_channel(node: ir.Node | None, op_type: str, axis: int = -1) -> tuple[ir.Value, np.ndarray] | None:
    """Returns the operands of a node that adds or multiplies by a constant that varies only along this axis."""
    if node is None or not is_a(node, op_type):
        return None
    for value, other in permutations(node.inputs):
        shape = shape_of(value)
        if value and len(shape) > 1 and (tensor := constant(other)) is not None and isinstance(shape[axis], int):
            sizes = [*[1] * (len(shape) - len(tensor.shape)), *tensor.shape.numpy()]
            if len(sizes) == len(shape) and tensor.size == sizes[axis] and tensor.size in (1, shape[axis]):
                return value, np.broadcast_to(tensor.numpy().astype(np.float32).ravel(), shape[axis])
    return None


def sums_giving(result: ir.Value, axis: int = -1) -> Iterator[ScaledSum]:
    """Yields each way to read a value as a scaled sum of two of its own shape. `axis` has the channels.

    The term is in half precision, and the addend has the type of the term or of the result.
    """
    node = result.producer()
    if node and is_a(node, "Cast") and node.inputs[0] and node.inputs[0].dtype == ir.DataType.FLOAT:
        node = private_producer(node.inputs[0])  # a scale such as 1e-6 is applied in fp32
    if node is None or not is_a(node, "Add") or not corners(result):
        return

    def scaled(value: ir.Value) -> tuple[ir.Value, np.ndarray] | None:
        return for_each_channel(private_producer(before_widening(value)), "Mul", axis) if only_reader(value) else None

    for first, second in sorted(permutations(filter(None, node.inputs)), key=lambda pair: not scaled(pair[0])):
        term, scale = scaled(first) or (first, np.ones(corners(result)[1][axis], np.float32))
        term, addend = before_widening(term), before_widening(second)
        are_alike = all((corners(each), constant(each)) == (corners(result), None) for each in (term, addend))
        has_types = result.dtype in (term.dtype, ir.DataType.FLOAT) and addend.dtype in (term.dtype, result.dtype)
        if are_alike and has_types and term.dtype in HALVES:
            yield ScaledSum(term, scale, addend, result)


def sum_of(term: ir.Value, axis: int = -1) -> ScaledSum | None:
    """Returns the scaled sum of its own type that alone reads a value."""
    value = term
    while (reader := only_reader(value)) and is_a(reader, "Cast", "Mul"):
        value = reader.outputs[0]
    sums = sums_giving(after_narrowing(reader.outputs[0]), axis) if reader and is_a(reader, "Add") else ()
    return next((each for each in sums if each.term is term and each.result.dtype == term.dtype), None)
