"""Splits a graph into the work that depends only on some inputs and the weights, and the rest."""

from collections.abc import Collection

import onnx_ir as ir

from monai_trt.graph.matching import has_subgraphs


def split_stages(model: ir.Model, hoisted: Collection[str]) -> tuple[ir.Model, ir.Model] | None:
    """The first stage's outputs are inputs of the second. None if there is no such work."""
    graph = model.graph
    if has_subgraphs(graph):
        return None
    varying = {value for value in graph.inputs if value.name not in hoisted}
    steady = set(graph.inputs) - varying
    for node in graph:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        elif not steady.isdisjoint(node.inputs):
            steady.update(node.outputs)

    # Only floats are handed over: an integer may be a shape, which TensorRT needs to see computed.
    handed = [
        str(value.name)
        for node in graph
        for value in node.outputs
        if value in steady and value.dtype and value.dtype.is_floating_point() and value.shape is not None
        if value.is_graph_output() or any(not varying.isdisjoint(reader.outputs) for reader in value.consumers())
    ]
    if not handed:
        return None
    model = model.clone()
    values = ir.convenience.create_value_mapping(model.graph)
    between = [_set_apart(model.graph, values[name], f"hoisted/{index}") for index, name in enumerate(handed)]
    inputs = list(model.graph.inputs)
    return extract(model, inputs, between), extract(model, [*inputs, *between], list(model.graph.outputs))


def _set_apart(graph: ir.Graph, value: ir.Value, name: str) -> ir.Value:
    """A value that the model returns is copied in the second stage, so that each call gets a tensor of its own."""
    if value.is_graph_output():
        copy = ir.node("Identity", [value], outputs=[ir.Value(name=value.name, type=value.type, shape=value.shape)])
        graph.append(copy)
        graph.outputs[graph.outputs.index(value)] = copy.outputs[0]
    value.name = name
    return value


def extract(model: ir.Model, available: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
    """The part of the model that computes `outputs`. Its inputs are those of `available` that it reads."""
    graph = ir.convenience.extract(model.graph, available, outputs)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    return ir.Model(graph, ir_version=model.ir_version)
