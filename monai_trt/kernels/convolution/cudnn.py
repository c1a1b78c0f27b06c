"""A convolution in cuDNN, through torch. It takes any groups, but none of its neighbours, not even its bias."""

import math
from functools import partial

import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, shape_of
from monai_trt.kernels.choice import CUT, LayerTimer, outline
from monai_trt.kernels.nodes import Operator, add_kernel, editor_at, elements, kernel_node, take_over


def seconds(node: ir.Node, is_activated: bool, timer: LayerTimer) -> float:
    """Returns an example's time in cuDNN, with the pass for its bias or activation. Infinite if it does not fit."""
    result, attributes = node.outputs[0], node.attributes
    pads = list(attributes.get_ints("pads", []))
    fits = (
        is_a(node, "Conv")
        and len(shape_of(result)) > 3
        and all(constant(value) is not None for value in node.inputs[1:] if value)
        and attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        and pads[: len(pads) // 2] * 2 == pads
    )
    if not fits:
        return math.inf
    has_tail = _bias(node) is not None or is_activated
    tail = timer.floor(0, 2 * elements(result)) + CUT
    return timer.kernels(("cudnn", outline(node)), partial(_alone, node)) + CUT + has_tail * tail


def put(node: ir.Node) -> None:
    """Replaces a convolution with cuDNN's, followed by its bias."""
    result, bias = node.outputs[0], _bias(node)
    edit = editor_at(result)
    sums = edit.value(result.dtype, shape_of(result))
    add_kernel(edit, _operator(node), node.inputs[:1], [sums])
    if bias is None:
        take_over(edit, result, sums)
    else:
        edit.replace_with(edit.biased(sums, bias.numpy()))


def _bias(node: ir.Node) -> ir.TensorProtocol | None:
    return constant((*node.inputs, None)[2])


def _alone(node: ir.Node) -> list[ir.Node]:
    source, result = (
        ir.val(name, node.outputs[0].dtype, ir.Shape(shape_of(value)))
        for name, value in (("source", node.inputs[0]), ("result", node.outputs[0]))
    )
    return [kernel_node(_operator(node), [source], [result])]


def _operator(node: ir.Node) -> Operator:
    weight, attributes = constant(node.inputs[1]), node.attributes
    assert weight is not None
    rank = len(weight.shape) - 2
    settings = {
        "padding": attributes.get_ints("pads", [0] * rank)[:rank],
        "stride": attributes.get_ints("strides", [1] * rank),
        "dilation": attributes.get_ints("dilations", [1] * rank),
        "groups": attributes.get_int("group", 1),
    }
    return Operator("cudnn", settings, weight.shape.numpy(), weight.tobytes)
