"""Attention with a bias, over a number of keys that 8 divides. The added keys get a bias of minus infinity.

TensorRT reads a bias with odd rows one value at a time, which makes Swin's windows of 343 voxels up to 4 times slower.
"""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, integers, replace_nodes
from monai_trt.graph.matching import is_a, private_producer, shape_of

_ALIGNMENT = 8


def rewrite(model: ir.Model) -> int:
    """Pads the keys of each attention with a bias to a multiple of 8."""
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if not is_a(node, "MatMul") or not (nodes := _scoring(node.inputs[0])):
        return None
    matmul, *changes = nodes
    (query, key), value = matmul.inputs, node.inputs[1]
    assert key is not None and value is not None
    keys = shape_of(node.inputs[0])[-1]
    if not (extra := -keys % _ALIGNMENT) or min(len(shape_of(key)), len(shape_of(value))) < 2:
        return None

    def longer(node: ir.Node, inputs: list[ir.Value | None]) -> ir.Value:
        result = edit.node(node.op_type, inputs, [*shape_of(node.outputs[0])[:-1], keys + extra], **node.attributes)
        result.type = node.outputs[0].type
        return result

    scores, previous, filling = longer(matmul, [query, _padded_keys(edit, key, extra)]), matmul, -np.inf
    for change in changes:
        others = [item for item in change.inputs if item and item is not previous.outputs[0]]
        if change.op_type == "Add":
            others, filling = [edit.pad(others[0], -1, extra, filling)], 0
        elif change.op_type == "Reshape":
            outer = edit.slice(others[0], {0: (0, len(shape_of(change.outputs[0])) - 1)})
            others = [edit.concat([outer, edit.constant(integers([keys + extra]))], 0)]
        scores, previous = longer(change, [scores, *others]), change
    return edit.node("MatMul", [scores, edit.pad(value, -2, extra)], shape_of(node.outputs[0]))


def _padded_keys(edit: Editor, key: ir.Value, extra: int) -> ir.Value:
    """Pads the keys before their transpose, where TensorRT pads them together with the values."""
    node = key.producer()
    if node and is_a(node, "Transpose") and (order := node.attributes.get_ints("perm")) and (source := node.inputs[0]):
        return edit.transpose(edit.pad(source, order[-1], extra), order)
    return edit.pad(key, -1, extra)


def _scoring(weights: ir.Value | None) -> list[ir.Node]:
    """A MatMul, Adds, Casts and Reshapes, and the Softmax that gives `weights`. The keys must stay last throughout."""
    last = private_producer(weights)
    casts = [last] if last and is_a(last, "Cast") else []
    softmax = private_producer(casts[0].inputs[0]) if casts else last
    if softmax is None or not is_a(softmax, "Softmax"):
        return []
    shape = shape_of(weights)
    if (
        not shape
        or not isinstance(shape[-1], int)
        or softmax.attributes.get_int("axis", -1) not in (-1, len(shape) - 1)
    ):
        return []
    nodes = [softmax, *casts]
    while (node := private_producer(nodes[0].inputs[0])) and is_a(node, "MatMul", "Add", "Cast", "Reshape"):
        nodes.insert(0, node)
        if not (dtype := node.outputs[0].dtype) or not dtype.is_floating_point():
            break
        if any(shape_of(value)[-1:] != shape[-1:] for value in _holding_keys(node)):
            break
        if node.op_type == "MatMul":
            return nodes if any(item.op_type == "Add" for item in nodes) else []
        if node.op_type == "Reshape" and shape_of(node.inputs[1]) != [len(shape_of(node.outputs[0]))]:
            break
    return []


def _holding_keys(node: ir.Node) -> list[ir.Value | None]:
    return [*node.outputs, *(node.inputs if node.op_type == "Add" else ())]
