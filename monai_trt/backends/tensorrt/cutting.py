"""Cuts a graph at its large attention nodes, for which a kernel of ours is faster. TensorRT-RTX takes no plugins."""

import math
from dataclasses import dataclass

import onnx_ir as ir

BLOCK = 64  # tokens that the kernel takes at a time
LEAST_SCORES = 2**30  # below this, a cut costs about as much as the kernel gains
_HEAD_SIZES = (32, 64)


@dataclass(frozen=True)
class Attention:
    inputs: list[str]  # query, key and value
    output: str
    scale: float


Link = ir.Model | Attention


def cut_at_attention(model: ir.Model) -> list[Link]:
    """Graphs and attentions, to be run in order and joined by their values' names. Empty if there is nothing to cut."""
    if not any(map(_is_large_attention, model.graph)) or not all(map(_is_static, model.graph.inputs)):
        return []
    if next(model.graph.subgraphs(), None) is not None:  # their bodies read values that are not among their inputs
        return []
    model = model.clone()
    graph = model.graph
    attentions = list(filter(_is_large_attention, graph))
    for node in attentions:
        _separate(graph, node)

    links: list[Link] = []
    ready, remaining = list(graph.inputs), list(graph)
    for node in attentions:
        part, remaining = _independent(remaining, attentions)
        remaining.remove(node)
        handed = [_hand_over(graph, value, remaining) for value in _read_later(part, remaining)]
        links += [_extract(model, ready, [*_returned(part), *handed, *filter(None, node.inputs)]), _record(node)]
        ready += [*handed, node.outputs[0]]
    return [*links, _extract(model, ready, _returned(remaining))]


def _is_static(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.shape is not None and value.shape.is_static()


def _sizes(value: ir.Value | None) -> tuple[int, ...]:
    assert value is not None and value.shape is not None
    return value.shape.numpy()


def _is_large_attention(node: ir.Node) -> bool:
    given = [value for value in node.inputs if value is not None]
    if (node.domain, node.op_type) != ("", "Attention") or len(given) != 3 or not all(map(_is_static, given)):
        return False
    query, key, value = map(_sizes, given)
    return (
        all(item.dtype == ir.DataType.FLOAT16 for item in given)
        and not any(attribute.value for name, attribute in node.attributes.items() if name != "scale")
        and node.attributes.get_float("scale", 1.0) > 0
        and not any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:])
        and len(query) == 4
        and key == value == (*query[:2], key[2], query[3])
        and query[3] in _HEAD_SIZES
        and query[2] % BLOCK == key[2] % BLOCK == 0
        and math.prod(query[:3]) * key[2] >= LEAST_SCORES
    )


def _separate(graph: ir.Graph, node: ir.Node) -> None:
    """Gives the node inputs and an output of its own, in the kernel's types."""
    for index, dtype in enumerate([ir.DataType.FLOAT16, ir.DataType.FLOAT16, ir.DataType.BFLOAT16]):
        own = ir.val(f"{node.name}/input_{index}", dtype, _sizes(node.inputs[index]))
        graph.insert_before(node, ir.node("Cast", [node.inputs[index]], {"to": int(dtype)}, outputs=[own]))
        node.replace_input_with(index, own)
    result = node.outputs[0]
    copy = ir.val(result.name, ir.DataType.FLOAT16, _sizes(node.inputs[0]))
    result.name, result.type, result.shape = f"{node.name}/result", copy.type, copy.shape
    result.replace_all_uses_with(copy, replace_graph_outputs=True)
    graph.insert_after(node, ir.node("Identity", [result], outputs=[copy]))


def _record(node: ir.Node) -> Attention:
    scale = node.attributes.get_float("scale", _sizes(node.outputs[0])[3] ** -0.5)
    return Attention([str(value.name) for value in node.inputs if value], str(node.outputs[0].name), scale)


def _independent(nodes: list[ir.Node], attentions: list[ir.Node]) -> tuple[list[ir.Node], list[ir.Node]]:
    """Those that need none of the attentions among them, and the others. Running early leaves less to hand over."""
    waiting = set(attentions).intersection(nodes)
    for node in nodes:
        if not waiting.isdisjoint(node.predecessors()):
            waiting.add(node)
    return [node for node in nodes if node not in waiting], [node for node in nodes if node in waiting]


def _returned(part: list[ir.Node]) -> list[ir.Value]:
    return [value for node in part for value in node.outputs if value.is_graph_output()]


def _read_later(part: list[ir.Node], later: list[ir.Node]) -> list[ir.Value]:
    """Only floats. An integer may be a shape, which TensorRT needs to see computed, so later graphs repeat it."""
    read = {value for node in later for value in node.inputs}
    values = [value for node in part if node.inputs for value in node.outputs if value in read]
    return [value for value in values if _is_static(value) and value.dtype and value.dtype.is_floating_point()]


def _hand_over(graph: ir.Graph, value: ir.Value, later: list[ir.Node]) -> ir.Value:
    """An image leaves its engine with the channels last, which is how TensorRT holds it."""
    sizes = _sizes(value)
    order = [0, *range(2, len(sizes)), 1] if len(sizes) > 3 else list(range(len(sizes)))
    handed = ir.val(f"{value.name}/handed", value.dtype, [sizes[axis] for axis in order])
    restored = ir.val(f"{value.name}/restored", value.dtype, sizes)
    for reader, index in list(value.uses()):
        if reader in later:
            reader.replace_input_with(index, restored)
    steps = [(value, handed, order), (handed, restored, sorted(order, key=order.__getitem__))]
    nodes = [
        ir.node("Transpose", [source], {"perm": perm}, outputs=[result])
        if len(sizes) > 3
        else ir.node("Identity", [source], outputs=[result])
        for source, result, perm in steps
    ]
    producer = value.producer()
    assert producer is not None
    graph.insert_after(producer, nodes)
    return handed


def _extract(model: ir.Model, ready: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
    graph = ir.convenience.extract(model.graph, ready, outputs)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    return ir.Model(graph, ir_version=model.ir_version)
