"""Finds attention in a graph: as one node, or spelled out as two products around a softmax."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, is_marked, only_reader, private_producer, shape_of
from monai_trt.graph.naming import TRACED_NODE
from monai_trt.graph.strides import RESHAPES
from monai_trt.kernels.nodes import HALVES

_NEUTRAL = {"is_causal", "scale", "qk_matmul_output_mode", "softmax_precision"}  # or else handled


class Operand(NamedTuple):
    """A value, with the order of its axes that gives (..., token, channel)."""

    value: ir.Value
    order: tuple[int, ...]


class Term(NamedTuple):
    """What is added to the scores, followed by the values that it passes through. A boolean one hides keys."""

    path: tuple[ir.Value, ...]
    hides_if: bool = False


@dataclass(frozen=True)
class AttentionNodes:
    """`result` is softmax(scale * query @ key.T + terms) @ value."""

    query: Operand
    key: Operand
    value: Operand
    result: ir.Value
    scale: float
    terms: tuple[Term, ...] = ()
    is_causal: bool = False
    is_spelled_out: bool = False
    gives_zeros: bool = False  # and not NaN, for a query from which every key is hidden


def attention_at(node: ir.Node) -> AttentionNodes | None:
    """Returns the attention in half precision whose last product is this marked node, if there is one."""
    if not is_marked(node) or node.outputs[0].dtype not in HALVES:
        return None
    return _of_a_node(node) if is_a(node, "Attention") else _spelled_out(node)


def scaling(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """Returns the input and the factor of a node that multiplies or divides by a positive constant."""
    if node is None or not is_a(node, "Mul", "Div"):
        return None
    for source, other in (node.inputs, node.inputs[::-1])[: 1 + is_a(node, "Mul")]:
        if source and 0 < (factor := _scalar(other)) < math.inf:
            return source, factor if is_a(node, "Mul") else 1 / factor
    return None


def subscripts(node: ir.Node) -> list[str]:
    """Returns those of an Einsum's two operands and its result. Nothing, if it repeats one or has an ellipsis."""
    parts = str(node.attributes.get_string("equation", "")).replace(" ", "").replace("->", ",").split(",")
    is_plain = len(parts) == 3 and all(part.isalpha() and len(set(part)) == len(part) for part in parts)
    return parts if is_a(node, "Einsum") and len(node.inputs) == 2 and is_plain else []


def _scalar(value: ir.Value | None) -> float:
    tensor = constant(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else math.nan


def _of_a_node(node: ir.Node) -> AttentionNodes | None:
    *given, mask = (*node.inputs, None)[:4]
    operands = [Operand(value, (0, 1, 2, 3)) for value in given if value and len(shape_of(value)) == 4]
    if (
        len(operands) < 3
        or not isinstance(size := shape_of(given[0])[3], int)
        or any(node.inputs[4:])
        or any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:])
        or any(attribute.value for name, attribute in node.attributes.items() if name not in _NEUTRAL)
    ):
        return None
    query, key, value = operands
    result, scale = node.outputs[0], node.attributes.get_float("scale", size**-0.5)
    terms, is_causal = (Term((mask,)),) if mask else (), bool(node.attributes.get_int("is_causal", 0))
    found = AttentionNodes(query, key, value, result, scale, terms, is_causal)
    reader, origin = only_reader(result), node.metadata_props.get(TRACED_NODE)
    if reader and origin and is_a(reader, "Where") and reader.metadata_props.get(TRACED_NODE) == origin:
        return replace(found, result=reader.outputs[0], gives_zeros=True)  # the export's own, for hidden keys
    return found


def _spelled_out(node: ir.Node) -> AttentionNodes | None:
    if not is_a(node, "MatMul", "Einsum") or (second := _operands(node)) is None:
        return None
    (weights, order), value = second
    while (softmax := private_producer(weights)) and is_a(softmax, "Cast", *RESHAPES) and _keeps_rows(softmax):
        weights = softmax.inputs[0] or weights
    if not softmax or not is_a(softmax, "Softmax") or list(order) != sorted(order):
        return None
    if softmax.attributes.get_int("axis", -1) not in (-1, len(shape_of(weights)) - 1):
        return None
    return _scored(
        softmax.inputs[0], (), AttentionNodes(value, value, value, node.outputs[0], 1.0, is_spelled_out=True)
    )


def _keeps_rows(node: ir.Node) -> bool:
    return shape_of(node.inputs[0])[-2:] == shape_of(node.outputs[0])[-2:] and _is_float(node.outputs[0])


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def _scored(scores: ir.Value | None, later: tuple[ir.Value, ...], found: AttentionNodes) -> AttentionNodes | None:
    """Walks back to the first product. `later` are the values after these scores, up to the softmax."""
    if scores is None or not _is_float(scores) or (node := private_producer(scores)) is None:
        return None
    path = (scores, *later)
    if is_a(node, "Cast", *RESHAPES):
        return _scored(node.inputs[0], path, found)
    if scaled := scaling(node):
        return _scored(scaled[0], path, replace(found, scale=found.scale * scaled[1]))
    for earlier, term, hides_if in _summands(node) if found.scale == 1 else ():
        if term and shape_of(earlier) == shape_of(scores):
            terms = (*found.terms, Term((term, *path), hides_if))
            if whole := _scored(earlier, path, replace(found, terms=terms)):
                return whole
    if not is_marked(node) or scores.dtype != found.result.dtype or (first := _operands(node)) is None:
        return None
    query, (key, (*outer, channel, token)) = first
    keeps_rows = shape_of(scores)[-2:] == shape_of(path[-1])[-2:]
    return replace(found, query=query, key=Operand(key, (*outer, token, channel))) if keeps_rows else None


def _summands(node: ir.Node) -> list[tuple[ir.Value | None, ir.Value | None, bool]]:
    """Each way to read a node as scores and a term, with the value of a mask that hides."""
    if is_a(node, "Add"):
        return [(node.inputs[0], node.inputs[1], False), (node.inputs[1], node.inputs[0], False)]
    if is_a(node, "Where"):
        mask, chosen, other = node.inputs
        ways = (other, chosen, True), (chosen, other, False)
        return [(scores, mask, hides_if) for scores, filling, hides_if in ways if _scalar(filling) == -math.inf]
    return []


def _operands(node: ir.Node) -> tuple[Operand, Operand] | None:
    """The two operands of a product, each with the order of its axes that a MatMul would take."""
    left, right = (*node.inputs, None, None)[:2]
    if not (left and right) or (rank := len(shape_of(left))) < 3 or len(shape_of(right)) != rank:
        return None
    if is_a(node, "MatMul"):
        return Operand(left, tuple(range(rank))), Operand(right, tuple(range(rank)))
    if not (parts := subscripts(node)) or len(summed := set(parts[0]) - set(parts[2])) != 1:
        return None
    (*outer, row, column), inner = list(parts[2]), summed.pop()
    wanted = [*outer, row, inner], [*outer, inner, column]
    if list(map(sorted, wanted)) != list(map(sorted, parts[:2])):
        return None
    return Operand(left, tuple(map(parts[0].index, wanted[0]))), Operand(right, tuple(map(parts[1].index, wanted[1])))
