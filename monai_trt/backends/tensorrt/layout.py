"""Images pass between the steps of a chain with the channels last, as TensorRT holds them, which saves two copies."""

from typing import Any

import onnx_ir as ir

from ...export.rewrites.matching import shape_of
from .library import trt

_MARK = "monai_trt.channels_last"


def can_be_channels_last(value: ir.Value) -> bool:
    shape = shape_of(value)
    is_half = value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return is_half and len(shape) in (4, 5) and isinstance(shape[1], int) and shape[1] % 8 == 0


def channels_last(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """The value, marked so. The model's own inputs and outputs keep their layout, so they get a marked copy."""
    if not value.is_graph_input() and not value.is_graph_output():
        value.metadata_props[_MARK] = "1"
        return value
    if _MARK not in value.meta:
        value.meta[_MARK] = copy = ir.val(f"{value.name}/channels_last", value.dtype, value.shape)
        node, producer = ir.node("Identity", [value], outputs=[copy]), value.producer()
        graph.insert_after(producer, node) if producer else graph.insert_before(graph[0], node)
    return channels_last(graph, value.meta[_MARK])


def set_formats(network: Any, graph: ir.Graph) -> None:
    marked = {value.name for value in (*graph.inputs, *graph.outputs) if _MARK in value.metadata_props}
    tensors = [*map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs))]
    for tensor in (tensor for tensor in tensors if tensor.name in marked):
        tensor.allowed_formats = 1 << int(trt.TensorFormat.DHWC8 if len(tensor.shape) == 5 else trt.TensorFormat.HWC8)
