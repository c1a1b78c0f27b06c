"""Where a model reads one token, such as a ViT's class token, the layers since the last attention need no other."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, integers
from monai_trt.graph.matching import constant, constant_operand, is_a, shape_of
from monai_trt.graph.residuals import NORMS

_ELEMENTWISE = "Add", "Div", "Erf", "Gelu", "Identity", "Mul", "Relu", "Sigmoid", "Sub", "Tanh"


def rewrite(model: ir.Model) -> int:
    """Moves each choice of one token in front of the layers that treat each token by itself."""
    return sum(_move(model.graph, node) for node in list(model.graph) if is_a(node, "Gather"))


def _move(graph: ir.Graph, choice: ir.Node) -> bool:
    index, shape = constant_operand(choice, 1), shape_of(choice.inputs[0])
    axis = choice.attributes.get_int("axis", 0) % max(len(shape), 1) - len(shape)  # from the end, as values broadcast
    if not isinstance(index, int) or not -len(shape) < axis < -1 or shape[axis] in (1, ir.SymbolicDim(None)):
        return False
    layers = _layers_before(graph, choice, axis)
    if not any(is_a(node, "MatMul") for node in layers):
        return False
    for node in layers:
        for place, value in _tokens_of(node, axis).items():
            if value.producer() not in layers:
                edit, position = Editor(graph, node), len(shape_of(value)) + axis
                node.replace_input_with(
                    place, edit.node("Gather", [value, integers([index])], _one(value, axis), axis=position)
                )
        node.outputs[0].shape = ir.Shape(_one(node.outputs[0], axis))
    choice.replace_input_with(1, Editor(graph, choice).constant(np.array(0, np.int64)))
    return True


def _layers_before(graph: ir.Graph, choice: ir.Node, axis: int) -> list[ir.Node]:
    """The nodes of whose results nothing else is read than the chosen token, from the last to the first."""
    layers, tokens = [], shape_of(choice.inputs[0])[axis]
    uses: dict[ir.Value | None, int] = defaultdict(int, {choice.inputs[0]: 1})  # that need only this token
    for node in reversed(graph):
        result, *extras = node.outputs
        is_private = 0 < uses[result] == len(result.uses()) and not result.is_graph_output() and not extras
        if is_private and _is_by_token(node) and all(each.shape is not None for each in filter(None, node.inputs)):
            operands = _tokens_of(node, axis).values()
            if operands and all(shape_of(value)[axis] == tokens for value in operands):
                layers.append(node)
                for value in operands:
                    uses[value] += 1
    return layers


def _is_by_token(node: ir.Node) -> bool:
    if is_a(node, *NORMS):
        return node.attributes.get_int("axis", -1) in (-1, len(shape_of(node.inputs[0])) - 1)
    if is_a(node, "MatMul"):
        return constant(node.inputs[1]) is not None and len(shape_of(node.inputs[1])) == 2
    return is_a(node, *_ELEMENTWISE)


def _tokens_of(node: ir.Node, axis: int) -> dict[int, ir.Value]:
    """The operands that differ from token to token, by their places."""
    operands = enumerate(node.inputs[:1] if is_a(node, "MatMul") else node.inputs)
    return {place: each for place, each in operands if each and _varies(each, axis)}


def _varies(value: ir.Value, axis: int) -> bool:
    return len(shape := shape_of(value)) >= -axis and shape[axis] != 1


def _one(value: ir.Value, axis: int) -> list[Any]:
    shape = shape_of(value)
    shape[axis] = 1
    return shape
