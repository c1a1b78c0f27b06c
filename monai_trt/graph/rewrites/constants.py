"""Evaluates once what depends on no input, like SwinUNETR's attention masks. The exporter folds only small tensors."""

import math
from contextlib import suppress

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch

from monai_trt.graph.checks import always_passes, drop_check, is_check
from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import constant, shape_of
from monai_trt.graph.torch_operator import TorchOperator, is_step

MAX_GROWTH_BYTES = 2**25  # past this, a broadcast is cheaper to compute than to store and read
_IR_VERSION = 10

Tensors = dict[ir.Value, ir.TensorProtocol]

_KEPT = {
    *("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("DequantizeLinear", "QuantizeLinear"),  # they tell TensorRT where to quantise
    *("If", "Loop", "Scan"),  # their bodies read values that are not among their inputs
    "Constant",
}


def rewrite(model: ir.Model) -> int:
    """Replaces the nodes that depend on no input with their values, and drops the checks that constants pass."""
    changed = 0
    for node in list(model.graph):
        if is_check(node) and always_passes(node):
            drop_check(node)
        if _is_foldable(node) and (arrays := _evaluate(node, _tensors(node))) is not None:
            edit = Editor(model.graph, node)
            ir.convenience.replace_all_uses_with(node.outputs, [edit.constant(array) for array in arrays])
            model.graph.remove(node, safe=True)
            changed += 1
    return changed


def evaluated(value: ir.Value, most_elements: int) -> np.ndarray | None:
    """Returns a value that depends on no input, even if `rewrite` found it too large. Else, or past the limit, None."""
    nodes, pending = set(), [value]
    while pending:
        if constant(each := pending.pop()) is None and (node := each.producer()) not in nodes:
            if node is None or not _can_evaluate(node) or not each.dtype:
                return None
            if _bytes(each) > most_elements * each.dtype.itemsize:
                return None
            nodes.add(node)
            pending += filter(None, node.inputs)
    known: Tensors = {}
    for node in filter(nodes.__contains__, value.graph or ()):
        computed = {each: known[each] for each in node.inputs if each in known}
        if (arrays := _evaluate(node, _tensors(node) | computed)) is None:
            return None
        known |= zip(node.outputs, map(ir.tensor, arrays), strict=True)
    tensor = known.get(value, constant(value))
    return None if tensor is None else tensor.numpy()


def _tensors(node: ir.Node) -> Tensors:
    return {value: tensor for value in node.inputs if value is not None and (tensor := constant(value)) is not None}


def _can_evaluate(node: ir.Node) -> bool:
    """ONNX Runtime would pick other nearest neighbours than PyTorch."""
    is_nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return (not node.domain or is_step(node)) and node.op_type not in _KEPT and not is_nearest


def _is_foldable(node: ir.Node) -> bool:
    if not _can_evaluate(node) or any(value.is_graph_output() for value in node.outputs):
        return False
    tensors = [constant(value) for value in node.inputs if value is not None]
    read = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    written = sum(map(_bytes, node.outputs))
    return all(tensor is not None for tensor in tensors) and written <= read + MAX_GROWTH_BYTES


def _bytes(value: ir.Value) -> float:
    """Returns a value's size, which is infinite if it is not known."""
    if not isinstance(value.type, ir.TensorType) or value.shape is None or not value.shape.is_static():
        return math.inf
    return math.prod(shape_of(value)) * value.type.dtype.itemsize


def _evaluate(node: ir.Node, tensors: Tensors) -> list[np.ndarray] | None:
    """The weights are fed as inputs, so that they are not serialised."""
    assert node.graph is not None
    if is_step(node):
        operands = [torch.tensor(tensors[value].numpy(), device="cpu") for value in filter(None, node.inputs)]
        with suppress(NotImplementedError):  # it runs only on a GPU
            return [result.numpy() for result in TorchOperator(node)(operands, torch.device("cpu"))]
        return None
    inputs = {
        value: ir.Value(name=f"input_{index}", type=ir.TensorType(tensor.dtype), shape=value.shape)
        for index, (value, tensor) in enumerate(tensors.items())
    }
    outputs = [ir.Value(name=f"output_{index}", type=value.type) for index, value in enumerate(node.outputs)]
    copy = ir.node(node.op_type, [value and inputs[value] for value in node.inputs], node.attributes, outputs=outputs)
    graph = ir.Graph(
        [*inputs.values()], outputs, nodes=[copy], opset_imports={"": node.graph.opset_imports[""]}, name="fold"
    )
    serialised = ir.to_proto(ir.Model(graph, ir_version=_IR_VERSION)).SerializeToString()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # starting a pool would take longer than most nodes
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(serialised, options, providers=["CPUExecutionProvider"])
        return session.run(None, {inputs[value].name: tensor.numpy() for value, tensor in tensors.items()})
    except Exception:  # it has no kernel for these types, say: the backend still may
        return None
