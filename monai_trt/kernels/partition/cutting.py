"""Cuts a graph with kernel nodes into graphs for TensorRT. TensorRT-RTX takes no plugins."""

import onnx_ir as ir

from monai_trt.graph.matching import is_a
from monai_trt.graph.stages import extract
from monai_trt.kernels.nodes import can_be_channels_last, kernel_of
from monai_trt.kernels.partition.layout import channels_last

Link = ir.Model | ir.Node


def cut_at_kernels(model: ir.Model) -> list[Link]:
    """Graphs and kernel nodes, to be run in order and joined by their values' names. It changes the model.

    What a kernel reads or the model returns is computed as early as it can be, which makes the fewest graphs. All
    else waits until it is needed, so that TensorRT can fuse it with its readers.
    """
    graph = model.graph
    _lay_out_operands(graph)
    earliest, repeated = _earliest(graph), _repeated(graph)
    stages: dict[ir.Node, set[int]] = {}
    handed: list[list[ir.Value]] = [[] for _ in range(max(earliest.values()) + 1)]
    for node in reversed([node for node in graph if not kernel_of(node)]):
        stages[node] = {stage for reader in node.successors() for stage in stages.get(reader, ())}
        stages[node] |= {earliest[node]} if _due(node) else set()
        if len(stages[node]) > 1 and node not in repeated:
            stages[node] = {stage := min(stages[node])}
            for value in node.outputs:
                if later := [reader for reader in value.consumers() if max(stages.get(reader, [0])) > stage]:
                    handed[stage].append(_hand_over(graph, value, later))

    links: list[Link] = []
    ready = list(graph.inputs)
    for stage, values in enumerate(handed):
        nodes = [node for node, first in earliest.items() if first == stage]
        kernels = list(filter(kernel_of, nodes))
        ready += [value for node in kernels for value in node.outputs]
        due = [value for node in nodes if not kernel_of(node) for value in _due(node)]
        links += kernels
        if outputs := list(dict.fromkeys([*due, *values])):
            links.append(extract(model, ready, outputs))
        ready += [value for value in values if value not in ready]
    return links


def _due(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.is_graph_output() or any(map(kernel_of, value.consumers()))]


def _earliest(graph: ir.Graph) -> dict[ir.Node, int]:
    """The first stage that has a node's inputs. A stage is some kernels and then a graph."""
    earliest: dict[ir.Node, int] = {}
    for node in graph:
        waits = [earliest[other] + bool(kernel_of(node) and not kernel_of(other)) for other in node.predecessors()]
        earliest[node] = max(waits, default=0)
    return earliest


def _repeated(graph: ir.Graph) -> set[ir.Node]:
    """Nodes that run in each graph that needs them: casts of inputs, and what may be a shape, which it must see."""
    data = set(graph.inputs)
    for node in graph:
        if not data.isdisjoint(node.inputs) and not is_a(node, "Shape", "Size"):
            data.update(node.outputs)
    casts = {node for value in graph.inputs for node in value.consumers() if is_a(node, "Cast")}
    return casts | {node for node in graph if not all(value in data and _is_float(value) for value in node.outputs)}


def _is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.shape is not None and value.type.dtype.is_floating_point()


def _hand_over(graph: ir.Graph, value: ir.Value, later: list[ir.Node]) -> ir.Value:
    """A transformer's tokens are no image: their channels are last already."""
    if not can_be_channels_last(value) or any(is_a(node, "LayerNormalization", "MatMul") for node in later):
        return value
    handed = channels_last(graph, value)
    for reader, index in list(value.uses()):
        if reader in later and reader is not handed.producer():
            reader.replace_input_with(index, handed)
    return handed


def _lay_out_operands(graph: ir.Graph) -> None:
    for node in list(graph):
        if (kernel := kernel_of(node)) and kernel.channels_last:
            for index, value in enumerate(node.inputs):
                if value is not None and can_be_channels_last(value):
                    node.replace_input_with(index, channels_last(graph, value))
            for value in filter(can_be_channels_last, node.outputs):
                channels_last(graph, value)
