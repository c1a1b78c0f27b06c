"""Sums in fp64. ONNX Runtime's run in fp32, and err by 1e-3 on a window that is mostly constant or far from zero."""

from typing import Any

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, integers
from monai_trt.graph.matching import shape_of


def _in_fp64(edit: Editor, op_type: str, x: ir.Value, *others: Any, **attributes: Any) -> ir.Value:
    op = edit.untyped
    return op("Cast", op(op_type, op("Cast", x, to=ir.DataType.DOUBLE), *others, **attributes), to=ir.DataType.FLOAT)


def _sum(edit: Editor, node: ir.Node, x: ir.Value) -> ir.Value:
    return _in_fp64(edit, node.op_type, x, *node.inputs[1:], **node.attributes)


def _moments(edit: Editor, node: ir.Node, x: ir.Value, axes: range) -> tuple[ir.Value, ir.Value]:
    """The values less their mean, and the factor that gives them a variance of 1."""
    op, over = edit.untyped, integers(axes)
    centred = op("Sub", x, _in_fp64(edit, "ReduceMean", x, over))
    variance = _in_fp64(edit, "ReduceMean", op("Mul", centred, centred), over)
    epsilon = np.array(node.attributes.get_float("epsilon", 1e-5), np.float32)
    return centred, op("Reciprocal", op("Sqrt", op("Add", variance, epsilon)))


def _layer_norm(edit: Editor, node: ir.Node, x: ir.Value) -> ir.Value | None:
    if (axis := node.attributes.get_int("axis", -1)) >= 0:
        return None
    op, (_, scale, bias) = edit.untyped, (*node.inputs, None)[:3]
    scaled = op("Mul", op("Mul", *_moments(edit, node, x, range(axis, 0))), scale)
    return scaled if bias is None else op("Add", scaled, bias)


def _group_norm(edit: Editor, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """An instance norm has a group for each channel."""
    if len(shape := shape_of(x)) < 2 or not isinstance(channels := shape[1], int):
        return None
    op, groups = edit.untyped, node.attributes.get_int("num_groups", channels)
    scale, bias = (op("Reshape", item, integers([groups, -1, 1])) for item in node.inputs[1:])
    grouped = op("Reshape", x, integers([0, groups, channels // groups, -1]))
    centred, factor = _moments(edit, node, grouped, range(2, 4))
    return op("Reshape", op("Add", op("Mul", centred, op("Mul", factor, scale)), bias), op("Shape", x))


MENDS = {
    **dict.fromkeys(["CumSum", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum"], _sum),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
}
