"""Translates torch's exported program into ONNX, with the weights as further inputs."""

import ast
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from monai_trt.export.checks import add_checks
from monai_trt.export.lowering import lower
from monai_trt.graph.naming import OPERATOR, ORIGIN, TRACED_NODE, name_nodes
from monai_trt.plan.target import Target
from monai_trt.process.patches import patched_here
from monai_trt.torch_internals import Exporter, Internal

_HAS_UNUSUAL = "monai_trt.has_unusual_operators"


class Steps(NamedTuple):
    """The operators that PyTorch is to run, beyond those that have no translation for the backend."""

    named: frozenset[str] = frozenset()  # as by `operator_of`
    all_unusual: bool = False  # all but the common layers and plain arithmetic


NO_STEPS = Steps()


def has_unusual_operators(model: ir.Model) -> bool:
    """Whether `Steps(all_unusual=True)` would give another graph."""
    return _HAS_UNUSUAL in model.metadata_props


def to_onnx(program: torch.export.ExportedProgram, target: Target, steps: Steps, is_dynamic: bool) -> ir.Model:
    """Returns the program as an optimised ONNX model. It changes the program."""
    # These import onnxscript, which takes a second that a cached plan does not need.
    from monai_trt.export.operators.sizes import check_sizes
    from monai_trt.export.operators.unusual import unusual_operators
    from monai_trt.export.optimiser import optimise

    check_sizes(program)
    unusual = unusual_operators(program)
    add_checks(program)
    try:
        model = _translated(program, target, steps.named, unusual if steps.all_unusual else set())
    except torch.onnx.OnnxExporterError:
        if steps.all_unusual or not unusual or is_dynamic:  # fixed sizes may do without steps
            raise
        model, steps = _translated(program, target, steps.named, unusual), steps._replace(all_unusual=True)
    if unusual and not steps.all_unusual:
        model.metadata_props[_HAS_UNUSUAL] = "1"
    graph, signature = model.graph, program.graph_signature
    for name in (*signature.parameters, *signature.buffers):  # as inputs, no rule can fold, merge or drop them
        if (weight := graph.initializers.pop(name, None)) is not None and weight.uses():
            weight.const_value = None
            graph.inputs.append(weight)
    optimise(model)
    for node in graph.all_nodes():  # as in a file, so that a kept graph needs the very same kernels
        for name in [name for name, item in node.attributes.items() if item.type == ir.AttributeType.FLOAT]:
            node.attributes[name] = ir.AttrFloat32(name, float(np.float32(node.attributes[name].value)))
    return model


def _translated(
    program: torch.export.ExportedProgram, target: Target, refused: frozenset[str], whole: set[Any]
) -> ir.Model:
    from monai_trt.export.operators import translations
    from monai_trt.export.operators.in_pytorch import dispatch
    from monai_trt.export.operators.unsupported import as_steps

    exporter = Exporter(target.opset, translations(target.opset) | as_steps(whole))
    usual = Internal.FIND_TRANSLATION.get()
    try:
        graph = None if whole else lower(program.graph, exporter.has_translation)
        lowered = exporter.decomposed(program) if graph is None else exporter.with_graph(program, graph)
    except Exception as error:
        raise torch.onnx.OnnxExporterError("The graph cannot be decomposed.") from error
    with patched_here(*Internal.FIND_TRANSLATION.place(), partial(dispatch, target, refused, usual)):
        return exporter.translated(lowered)


def name_graph(graph: ir.Graph, inputs: list[str], outputs: list[str]) -> None:
    """Names a graph's inputs and outputs, and its nodes after their modules, for errors and profiles."""
    # An output must be a value of its own, not an input, a weight or another output.
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.node("Identity", [value])
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.append(copy)
            graph.outputs[index] = copy.outputs[0]

    for index, node in enumerate(graph.all_nodes()):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        paths = [scope.removeprefix("replica.") for scope in scopes if scope.startswith("replica.")]
        for key in node.metadata_props.keys() - {OPERATOR, TRACED_NODE}:  # stack traces, with their paths
            del node.metadata_props[key]
        node.metadata_props[ORIGIN] = f"{paths[-1] if paths else ''}/{node.op_type}_{index}"
    name_nodes(graph)
    for value, name in zip([*graph.inputs[: len(inputs)], *graph.outputs], [*inputs, *outputs], strict=True):
        value.name = name
    graph.metadata_props.clear()
