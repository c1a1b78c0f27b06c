"""The last edits of a graph, for what TensorRT lacks or computes wrongly."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from monai_trt.graph.editing import Editor, integers, replace_nodes
from monai_trt.graph.matching import is_a, is_marked, shape_of
from monai_trt.graph.precision import widen_marked
from monai_trt.graph.rewrites import WITHOUT_KERNELS, apply_rewrites
from monai_trt.graph.sizes import corners, note_ranges
from monai_trt.options import Profile


def for_tensorrt(model: ir.Model) -> ir.Model:
    """Finishes the nodes that no kernel of ours has taken."""
    if any(map(is_marked, model.graph)):
        apply_rewrites(model, WITHOUT_KERNELS)
    widen_marked(model.graph)
    _widen_short_inputs(model.graph)
    _expand_masks(model.graph)
    replace_nodes(model, _search_as_a_row)
    replace_nodes(model, _average_unlike_its_twin)
    replace_nodes(model, _spelled_out_group)
    RemoveUnusedNodesPass()(model)
    return model


def with_safe_optima(graph: ir.Graph, profiles: tuple[Profile, ...]) -> tuple[Profile, ...]:
    """Moves an optimum to the maximum if it leaves an image a single voxel. A `Context` says why it must not."""
    note_ranges(graph, profiles)
    values = *graph.inputs, *(value for node in graph for value in node.outputs)
    voxels = {tuple(math.prod(shape[2:]) for shape in corners(value)) for value in values} - {()}
    return tuple(
        _with_largest_images(profile)
        if any(each[3 * index + 1] == 1 < each[3 * index + 2] for each in voxels)
        else profile
        for index, profile in enumerate(profiles)
    )


def _with_largest_images(profile: Profile) -> Profile:
    """A batch that all inputs share keeps its optimum."""
    batches = {tuple(shape[:1] for shape in shapes) for shapes in profile.values() if shapes[0][:1] != shapes[2][:1]}
    kept = int(
        len(batches) == 1 and any(len(shapes[0]) > 3 and shapes[0][0] < shapes[2][0] for shapes in profile.values())
    )
    return {name: (least, (*usual[:kept], *most[kept:]), most) for name, (least, usual, most) in profile.items()}


def _widen_short_inputs(graph: ir.Graph) -> None:
    """Scans are stored in 16-bit integers, which TensorRT lacks. If they are only cast, 32 bits give the same."""
    for value in graph.inputs:
        is_short = value.dtype in (ir.DataType.INT16, ir.DataType.UINT16)
        if is_short and all(is_a(node, "Cast", "Shape") for node in value.consumers()):
            value.type = ir.TensorType(ir.DataType.INT32)


def _search_as_a_row(edit: Editor, node: ir.Node) -> ir.Value | None:
    """TensorRT finds the place of an extreme only in a tensor with at least two axes."""
    if not is_a(node, "ArgMax", "ArgMin") or len(length := shape_of(node.inputs[0])) != 1:
        return None
    row, shape = edit.node("Unsqueeze", [node.inputs[0], integers([0])], [1, *length]), shape_of(node.outputs[0])
    found = edit.node(node.op_type, [row], [1, *shape], **{**node.attributes, "axis": 1})
    found.dtype = ir.DataType.INT64
    return edit.node("Squeeze", [found, integers([0])], shape)


def _average_unlike_its_twin(edit: Editor, node: ir.Node) -> ir.Value | None:
    """TensorRT-RTX takes two averages for one if they differ only in whether they count the padding."""
    if not is_a(node, "AveragePool") or node.attributes.get_int("count_include_pad") or node.graph is None:
        return None
    source, shape, pads = node.inputs[0], shape_of(node.outputs[0]), node.attributes.get_ints("pads", [])
    twins = (each.attributes for each in node.graph if is_a(each, "AveragePool"))
    if not (source and source.dtype and any(pads)) or not any(
        each.get_int("count_include_pad") and each.get_ints("pads") == pads for each in twins
    ):
        return None
    ones = edit.node("Expand", [np.ones((), source.dtype.numpy()), edit.sizes(source)], shape_of(source))
    settings = {**node.attributes, "count_include_pad": 1}
    return edit.node("Div", [edit.node("AveragePool", [each], shape, **settings) for each in (source, ones)], shape)


def _spelled_out_group(edit: Editor, node: ir.Node) -> ir.Value | None:
    """TensorRT takes a norm of one group for an instance norm."""
    if not is_a(node, "GroupNormalization") or node.attributes.get_int("num_groups") != 1:
        return None
    source, scale, bias = (edit.cast(value, ir.DataType.FLOAT) for value in filter(None, node.inputs))
    shape, dtype = shape_of(source), node.outputs[0].dtype
    axes, one, ones = integers(range(1, len(shape))), [*shape[:1], *[1] * len(shape[1:])], [1] * len(shape[2:])
    centred = edit.node("Sub", [source, edit.node("ReduceMean", [source, axes], one)], shape)
    variance = edit.node("ReduceMean", [edit.node("Mul", [centred, centred], shape), axes], one)
    padded = edit.node("Add", [variance, np.array(node.attributes.get_float("epsilon", 1e-5), np.float32)], one)
    result = edit.node("Div", [centred, edit.node("Sqrt", [padded], one)], shape)
    for op_type, weight in ("Mul", scale), ("Add", bias):
        by_channel = edit.node("Reshape", [weight, integers([-1, *ones])], [*shape_of(weight), *ones])
        result = edit.node(op_type, [result, by_channel], shape)
    return edit.cast(result, dtype or ir.DataType.FLOAT)


def _expand_masks(graph: ir.Graph) -> None:
    """Expands attention masks over queries and keys. TensorRT broadcasts them only over the batch and the heads."""
    for node in [node for node in graph if is_a(node, "Attention")]:
        query, key, _, mask = (*node.inputs, None)[:4]
        if query is None or key is None or mask is None:
            continue
        if shape_of(mask)[-2:] != (tokens := [shape_of(query)[-2], shape_of(key)[-2]]):
            edit = Editor(graph, node)
            sizes = edit.concat([edit.sizes(each, start=-2, end=-1) for each in (query, key)], 0)
            node.replace_input_with(3, edit.node("Expand", [mask, sizes], [*shape_of(mask)[:-2], *tokens]))
