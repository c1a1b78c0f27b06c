"""Puts the kernel in the place of each attention node on which it is faster than the backend."""

import math
from concurrent.futures import Future
from functools import partial

import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import is_marked, shape_of, unmasked_attention
from monai_trt.graph.sizes import corners, usual_shape
from monai_trt.kernels.attention.settings import AttentionSettings, variants
from monai_trt.kernels.choice import CUT, LayerTimer, example, outline, size_class
from monai_trt.kernels.nodes import add_kernel, kernel_node, suits_kernels

LEAST_SCORES = 2**27  # below this, compiling would cost more than any number of calls gain
_DTYPES = [ir.DataType.FLOAT16, ir.DataType.FLOAT16, ir.DataType.BFLOAT16]


def start_timing(model: ir.Model, timer: LayerTimer) -> None:
    """Has the timer's threads take the times that `place` will need, while other layers are searched."""
    for node in {size_class(node): node for node in filter(_fits, model.graph)}.values():
        _jobs(example(node), timer)


def place(model: ir.Model, timer: LayerTimer) -> None:
    """Replaces the attention nodes on which the kernel wins, in place."""
    replace_nodes(model, partial(_replacement, timer))


def _jobs(node: ir.Node, timer: LayerTimer) -> list[Future[float]]:
    """The backend's time for an example, and then each variant's."""
    key, ways = outline(node), variants(shape_of(node.inputs[0])[3])
    theirs = timer.threads.submit(timer.backend, node)
    return [theirs, *(timer.threads.submit(timer.kernels, (way, key), partial(_alone, way, node)) for way in ways)]


def _fits(node: ir.Node) -> bool:
    if not is_marked(node) or (given := unmasked_attention(node)) is None or not all(map(suits_kernels, given)):
        return False
    query, key, _ = map(usual_shape, given)
    return (
        node.outputs[0].dtype == ir.DataType.FLOAT16
        and all(shape_of(each)[3:] in ([32], [64]) for each in given)
        and not any(attribute.value for name, attribute in node.attributes.items() if name != "scale")
        and node.attributes.get_float("scale", 1.0) > 0
        and all(k == v == (*q[:2], k[2], q[3]) for q, k, v in zip(*map(corners, given), strict=True))
        and math.prod(query[:3]) * key[2] >= LEAST_SCORES
    )


def _replacement(timer: LayerTimer, edit: Editor, node: ir.Node) -> ir.Value | None:
    if not _fits(node):
        return None
    shape = shape_of(node.inputs[0])
    ways, scale = variants(shape[3]), node.attributes.get_float("scale", shape[3] ** -0.5)
    theirs, *times = (job.result() for job in _jobs(example(node), timer))
    if (ours := min(times)) == math.inf or ours + 2 * CUT > theirs:
        return None
    operands = [edit.cast(*pair) for pair in zip(filter(None, node.inputs), _DTYPES, strict=True)]
    add_kernel(edit, ways[times.index(ours)].kernel(scale), operands, [result := edit.value(_DTYPES[0], shape)])
    return edit.node("Identity", [result], shape)


def _alone(settings: AttentionSettings, node: ir.Node) -> list[ir.Node]:
    likes = zip("qkvr", [*_DTYPES, _DTYPES[0]], [*node.inputs, node.inputs[0]], strict=True)
    *operands, result = (ir.val(name, dtype, ir.Shape(shape_of(like))) for name, dtype, like in likes)
    return [kernel_node(settings.kernel(settings.size**-0.5), operands, [result])]
