"""Cuts a graph with kernel nodes into graphs for TensorRT. TensorRT-RTX takes no plugins."""

from functools import partial

import onnx_ir as ir

from monai_trt.graph.matching import is_a, readers_past_casts
from monai_trt.graph.partition import Part, partition
from monai_trt.graph.residuals import NORMS
from monai_trt.kernels.conversion.matcher import conversions
from monai_trt.kernels.nodes import can_be_channels_last, has_channels_last, kernel_of
from monai_trt.kernels.partition.layout import channels_last, is_channels_last, is_plain, plain


def cut_at_kernels(model: ir.Model) -> list[Part]:
    """Graphs and kernel nodes, which hand each other images with the channels last. It changes the model."""
    _lay_out_operands(model.graph)
    parts = partition(model, kernel_of, _can_cross, partial(_hand_over, model.graph))
    return [step for part in parts for step in (isinstance(part, ir.Model) and _converting(part.graph)) or [part]]


def _converting(part: ir.Graph) -> list[Part]:
    return [*conversions(part, set(filter(is_channels_last, (*part.inputs, *part.outputs))))]


def _can_cross(value: ir.Value) -> bool:
    """An integer may be a shape, and the cast of an input costs nothing where it is fused."""
    node = value.producer()
    if node and is_a(node, "Cast") and any(each.is_graph_input() for each in filter(None, node.inputs)):
        return False
    return isinstance(value.type, ir.TensorType) and value.shape is not None and value.type.dtype.is_floating_point()


def _hand_over(graph: ir.Graph, value: ir.Value, later: list[ir.Node]) -> ir.Value:
    if not can_be_channels_last(value) or _are_tokens(value):
        return value
    handed = channels_last(graph, value)
    for reader, index in list(value.uses()):
        if reader in later and reader is not handed.producer():
            reader.replace_input_with(index, handed)
    return handed


def _are_tokens(value: ir.Value) -> bool:
    """A grid of tokens is no image: its channels are last already. As one, each norm would read it with a stride."""
    readers = readers_past_casts(value)
    return is_plain(value) or any(is_a(node, *NORMS, "MatMul") for node in readers)


def _lay_out_operands(graph: ir.Graph) -> None:
    """A value has the layout of the first kernel that writes or reads it. One that needs the other gets a copy."""
    for node in list(filter(kernel_of, graph)):
        for index, value in enumerate((*node.inputs, *node.outputs)):
            if value is not None and can_be_channels_last(value):
                laid_out = (channels_last if has_channels_last(node, value) else plain)(graph, value)
                if index < len(node.inputs):
                    node.replace_input_with(index, laid_out)
