"""The queries, keys and values of self-attention from one linear layer, where a model has three.

That reads the tokens once, and attention reads its operands where they lie.
"""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import constant, is_a, private_producer, shape_of
from monai_trt.graph.strides import RESHAPES


def rewrite(model: ir.Model) -> int:
    """Joins the layers before each attention whose operands are views of three products of the same tokens."""
    return sum(_join(model.graph, node) for node in list(model.graph) if is_a(node, "Attention"))


def _join(graph: ir.Graph, attention: ir.Node) -> bool:
    found = [each for value in attention.inputs[:3] if (each := _projection(value))]
    if len(found) < 3 or len({source for _, source, *_ in found}) > 1:
        return False
    nodes, (source, *_), matrices, biases = zip(*found, strict=True)
    matrix, bias = np.concatenate(matrices, 1), np.concatenate(biases)
    edit, shape = Editor(graph, next(node for node in graph if node in nodes)), [*shape_of(source)[:-1], len(bias)]
    joint = edit.node("MatMul", [source, matrix], shape)
    joint, start = edit.node("Add", [joint, bias], shape) if bias.any() else joint, 0
    for node, own in zip(nodes, biases, strict=True):
        edit = Editor(graph, node)
        edit.replace_with(edit.slice(joint, {len(shape) - 1: (start, start := start + len(own))}))
    return True


def _projection(value: ir.Value | None) -> tuple[ir.Node, ir.Value, np.ndarray, np.ndarray] | None:
    """The last node of the linear layer of which a value is a view, and its source, matrix and bias."""
    while (last := private_producer(value)) and is_a(last, "Transpose", *RESHAPES):
        value = last.inputs[0]
    added = constant(last.inputs[1]) if last and is_a(last, "Add") else None
    product = last if last is None or added is None else private_producer(last.inputs[0])
    if last is None or product is None or not is_a(product, "MatMul") or (source := product.inputs[0]) is None:
        return None
    if (weights := constant(product.inputs[1])) is None or len(weights.shape) != 2 or not shape_of(source):
        return None
    matrix = weights.numpy()
    bias = np.zeros(matrix.shape[1], matrix.dtype) if added is None else added.numpy()
    return (last, source, matrix, bias) if bias.shape == matrix.shape[1:] else None
