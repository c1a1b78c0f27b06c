"""Splits a graph into the work that depends only on some inputs and the weights, and the rest."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from .rewrites.matching import has_subgraphs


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
    return (_first(model.clone(), handed), _second(model.clone(), handed)) if handed else None


def _first(model: ir.Model, handed: list[str]) -> ir.Model:
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs[:] = [values[name] for name in handed]
    for index, value in enumerate(model.graph.outputs):
        value.name = f"hoisted/{index}"
    return _pruned(model)


def _second(model: ir.Model, handed: list[str]) -> ir.Model:
    values = ir.convenience.create_value_mapping(model.graph)
    for index, value in enumerate(values[name] for name in handed):
        given = ir.Value(name=f"hoisted/{index}", type=value.type, shape=value.shape)
        model.graph.inputs.append(given)
        producer = value.producer()
        assert producer is not None
        copy = ir.node("Identity", [given], outputs=[ir.Value(name=value.name, type=value.type, shape=value.shape)])
        model.graph.insert_after(producer, copy)
        ir.convenience.replace_all_uses_with(value, copy.outputs[0], replace_graph_outputs=True)
        value.name = f"{value.name}/replaced"
    return _pruned(model)


def _pruned(model: ir.Model) -> ir.Model:
    RemoveUnusedNodesPass()(model)
    for value in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)
    return model
