"""Names a graph's inputs after the arguments and its nodes after their modules, for errors and profiles."""

import ast

import onnx_ir as ir

from .rewrites.own_kernels import MARK


def name_graph(graph: ir.Graph, inputs: list[str], outputs: list[str]) -> None:
    # An output must be a value of its own, not an input, a weight or another output.
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.node("Identity", [value])
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.append(copy)
            graph.outputs[index] = copy.outputs[0]

    # The slash keeps every inner name apart from the arguments' names.
    for index, value in enumerate(list(graph.initializers.values())):
        value.name = f"weight/{index}"
    for index, node in enumerate(graph.all_nodes()):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = next((scope for scope in reversed(scopes) if scope.startswith("twin.")), "").removeprefix("twin.")
        node.name = f"{module}/{node.op_type}_{index}"
        for key in node.metadata_props.keys() - {MARK}:  # stack traces, with their paths
            del node.metadata_props[key]
        for position, value in enumerate(node.outputs):
            value.name = f"{node.name}:{position}"
    for value, name in zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True):
        value.name = name
    graph.metadata_props.clear()
