"""Images pass between the steps of a chain with the channels last, as TensorRT holds them, which saves two copies."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from monai_trt.graph.editing import Editor, integers
from monai_trt.graph.matching import is_a, is_transpose, only_reader, shape_of, to_image, to_tokens
from monai_trt.graph.naming import name_nodes
from monai_trt.kernels.nodes import View, can_be_channels_last, has_channels_last, kernel_of

_MARK, _PLAIN = "monai_trt.channels_last", "monai_trt.plain"


def drop_outer_transposes(model: ir.Model) -> list[str]:
    """Has the chain use the memory of the model's own channels-last inputs and outputs as it is.

    Returns the names of those inputs and outputs, which now have the shape of an image.
    """
    graph, moved = model.graph, []
    for value in graph.inputs:
        reader, rank = only_reader(value), len(shape_of(value))
        if reader and is_transpose(reader, to_image(rank)) and _is_inner(reader.outputs[0]):
            value.shape = reader.outputs[0].shape
            reader.outputs[0].replace_all_uses_with(value)
            moved.append(value)
    for index, value in enumerate(graph.outputs):
        node = _original(value).producer()
        source = node.inputs[0] if node and is_transpose(node, to_tokens(len(shape_of(value)))) else None
        if source and _is_inner(image := _original(source)) and graph.outputs.count(value) == 1:
            graph.outputs[index] = image
            image.name, value.name = value.name, f"{value.name}/transposed"
            moved.append(image)
    RemoveUnusedNodesPass()(model)
    for value in moved:
        set_channels_last(value)
    return [str(value.name) for value in moved]


def _is_inner(image: ir.Value) -> bool:
    """Whether an image is no input, output or view, and may have its channels last, which kernels for tokens forbid."""
    is_free = can_be_channels_last(image) and not (is_plain(image) or isinstance(kernel_of(image.producer()), View))
    return is_free and image.producer() is not None and not image.is_graph_output()


def is_plain(value: ir.Value) -> bool:
    """Whether a kernel reads or writes this value in the order of its axes."""
    nodes = (node for node in (value.producer(), *value.consumers()) if node and kernel_of(node))
    return not all(has_channels_last(node, value) for node in nodes)


def _original(value: ir.Value) -> ir.Value:
    """Returns the value of which this one is a plain copy."""
    node = value.producer()
    source = node.inputs[0] if node and is_a(node, "Identity", "Cast") else None
    return _original(source) if source and source.dtype == value.dtype else value


def channels_last(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """The value, marked so. The model's own inputs and outputs, and plain values, get a marked copy."""
    if is_channels_last(value) or not (value.is_graph_input() or value.is_graph_output() or _PLAIN in value.meta):
        set_channels_last(value)
        return value
    if _MARK not in value.meta:
        value.meta[_MARK] = _copy(graph, value, "channels_last")
    return channels_last(graph, value.meta[_MARK])


def plain(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """The value, which then keeps the order of its axes in memory, or a copy if it has its channels last."""
    if not is_channels_last(value):
        value.meta[_PLAIN] = value
    elif _PLAIN not in value.meta:
        value.meta[_PLAIN] = plain(graph, _copy(graph, value, "plain"))
    return value.meta[_PLAIN]


def _copy(graph: ir.Graph, value: ir.Value, suffix: str) -> ir.Value:
    copy = ir.val(f"{value.name}/{suffix}", value.dtype, value.shape)
    node, producer = ir.node("Identity", [value], outputs=[copy]), value.producer()
    graph.insert_after(producer, node) if producer else graph.insert_before(graph[0], node)
    return copy


def with_transposed_edges(model: ir.Model) -> ir.Model:
    """A copy whose marked inputs and outputs keep their shapes and their memory, though TensorRT sees no format."""
    model = model.clone()
    graph = model.graph
    name_nodes(graph)  # a step has names from earlier edits, which ours would repeat
    for value in filter(is_channels_last, graph.inputs):
        uses, rank = list(value.uses()), len(shape_of(value))
        edit, last = Editor(graph, graph[0]), to_tokens(rank)
        stored = _reshaped(edit, value, like=value, order=last)
        image = edit.transpose(stored, to_image(rank))
        for reader, index in uses:
            reader.replace_input_with(index, image)
        del value.metadata_props[_MARK]
    for index, value in enumerate(graph.outputs):
        if is_channels_last(value):
            del value.metadata_props[_MARK]
            name, value.name, rank = value.name, f"{value.name}/channels_first", len(shape_of(value))
            last_node = ir.node("Identity", [value], outputs=[ir.val(name, value.dtype, value.shape)])
            graph.append(last_node)
            graph.outputs[index], edit = last_node.outputs[0], Editor(graph, last_node)
            stored = edit.transpose(value, to_tokens(rank))
            last_node.replace_input_with(0, _reshaped(edit, stored, like=value, order=range(rank)))
    name_nodes(graph)  # those at its edges had to stay
    return model


def _reshaped(edit: Editor, value: ir.Value, like: ir.Value, order: Sequence[int]) -> ir.Value:
    wanted = edit.node("Gather", [edit.sizes(like), integers(order)], [len(order)])
    return edit.node("Reshape", [value, wanted], [shape_of(like)[axis] for axis in order])


def set_channels_last(value: ir.Value) -> None:
    """Marks a value as lying in memory with its channels last."""
    value.metadata_props[_MARK] = "1"


def is_channels_last(value: ir.Value) -> bool:
    """Whether a value is marked as lying in memory with its channels last."""
    return _MARK in value.metadata_props
