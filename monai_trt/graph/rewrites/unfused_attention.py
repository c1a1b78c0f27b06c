"""Attention as two matmuls and a softmax, since TensorRT has no fused attention in full fp32."""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import is_a, shape_of

_HIDDEN = np.array(-np.inf, np.float32)


def rewrite(model: ir.Model) -> int:
    """Spells out each Attention node."""
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if not is_a(node, "Attention") or any(node.inputs[4:]) or any(extra.uses() for extra in node.outputs[1:]):
        return None
    query, key, value, mask = (*node.inputs, None)[:4]
    assert query is not None and key is not None
    *outer, size = shape_of(query)
    if len(outer) != 3 or shape_of(key)[1] != outer[1] or not isinstance(size, int) or query.dtype != ir.DataType.FLOAT:
        return None

    shape, scale = [*outer, shape_of(key)[2]], np.array(node.attributes.get_float("scale", size**-0.5), np.float32)
    unscaled = edit.node("MatMul", [query, edit.transpose(key, [0, 1, 3, 2])], shape)
    scores = edit.node("Mul", [unscaled, scale], shape)
    if node.attributes.get_int("is_causal", 0):
        scores = edit.sum([scores, _causal_bias(edit, scores)])
    if mask is not None and mask.dtype == ir.DataType.BOOL:
        scores = edit.node("Where", [mask, scores, _HIDDEN], shape)
        scores.dtype = query.dtype
    elif mask is not None:
        scores = edit.sum([scores, mask])
    return edit.node("MatMul", [edit.node("Softmax", [scores], shape, axis=-1), value], shape_of(node.outputs[0]))


def _causal_bias(edit: Editor, scores: ir.Value) -> ir.Value:
    tokens = shape_of(scores)[2:]
    sizes = edit.sizes(scores, start=2)
    return edit.node("Trilu", [edit.node("Expand", [_HIDDEN, sizes], tokens), np.array(1, np.int64)], tokens, upper=1)
