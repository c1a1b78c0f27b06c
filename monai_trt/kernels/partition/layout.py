"""Images pass between the steps of a chain with the channels last, as TensorRT holds them, which saves two copies."""

import onnx_ir as ir

_MARK = "monai_trt.channels_last"


def channels_last(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """The value, marked so. The model's own inputs and outputs keep their layout, so they get a marked copy."""
    if not value.is_graph_input() and not value.is_graph_output():
        set_channels_last(value)
        return value
    if _MARK not in value.meta:
        value.meta[_MARK] = copy = ir.val(f"{value.name}/channels_last", value.dtype, value.shape)
        node, producer = ir.node("Identity", [value], outputs=[copy]), value.producer()
        graph.insert_after(producer, node) if producer else graph.insert_before(graph[0], node)
    return channels_last(graph, value.meta[_MARK])


def set_channels_last(value: ir.Value) -> None:
    value.metadata_props[_MARK] = "1"


def is_channels_last(value: ir.Value) -> bool:
    return _MARK in value.metadata_props
