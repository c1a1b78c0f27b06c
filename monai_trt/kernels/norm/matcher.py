"""Finds the norms that suit the kernels, and puts those in the place of each and of its neighbours.

A convolution of ours stands in for the first kernel if it gives the image, and for the last if it reads the result.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import NormNode, is_marked, normalisation, only_reader, private_producer, shape_of
from monai_trt.kernels.choice import CUT, LayerTimer
from monai_trt.kernels.neighbours import IDENTITY, Activation, activation_after, joined, sum_after
from monai_trt.kernels.nodes import (
    HALVES,
    add_kernel,
    can_be_channels_last,
    comes_from_a_kernel,
    editor_at,
    elements,
    kernel_of,
    suits_kernels,
    take_over,
)
from monai_trt.kernels.norm.excitation import Excitation, excitation_at, excitation_kernel
from monai_trt.kernels.norm.halves import ScaleAndShift, batch_norm, bias, means_of, suits_norms
from monai_trt.kernels.norm.settings import (
    THREADS,
    NormaliseSettings,
    affine_kernel,
    means_kernel,
    moments_kernel,
    normalise_kernel,
)

Scaling = NormNode | ScaleAndShift | Excitation  # what gives each channel of its source a scale and a shift


@dataclass(frozen=True)
class _Tail:
    """What the last kernel takes in after its norm."""

    result: ir.Value
    activation: Activation
    addend: ir.Value | None = None
    addend_norm: NormNode | None = None  # that gives the addend
    adds_last: bool = False
    gives_joined: bool = False


def place(model: ir.Model, timer: LayerTimer) -> None:
    """Replaces the norms for which kernels pay, and the means of spelled-out norms, in place."""
    taken: set[ir.Node | None] = set()
    for node in list(model.graph):
        if node in taken or (norm := fitting_norm(node)) is None:
            continue
        if not can_be_channels_last(norm.source):
            if _given_moments(norm.source):
                edit = editor_at(node.outputs[0])
                edit.replace_with(_scaled(edit, norm))
        elif _pays(norm, tail := _tail(node.outputs[0]), timer):
            if tail.addend and tail.addend_norm:
                taken.add(tail.addend.producer())
            edit = editor_at(tail.result)
            take_over(edit, tail.result, _normalised(edit, norm, tail)[0])
    for image in [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]:
        if means := means_of(image):
            _take_means(image, *means)


def put_batch_norm(node: ir.Node) -> None:
    """Replaces the node and its activation, if it is a batch norm or a bias of what a kernel gives."""
    if (norm := batch_norm(node) or bias(node)) and comes_from_a_kernel(norm.source):
        tail = _Tail(*activation_after(node.outputs[0]))
        edit = editor_at(tail.result)
        take_over(edit, tail.result, _normalised(edit, norm, tail)[0])


def put_excitation(node: ir.Node) -> None:
    """Replaces the node with its sum and activation, if it ends a squeeze-and-excitation of what a kernel gives."""
    if (excitation := excitation_at(node)) and comes_from_a_kernel(excitation.source):
        tail = replace(_tail(excitation.result), addend_norm=None)
        edit = editor_at(tail.result)
        take_over(edit, tail.result, _normalised(edit, excitation, tail)[0])


def put_join(node: ir.Node) -> None:
    """Replaces the node if it joins the channels of two kernels' images, together with a batch norm that reads it."""
    image = node.outputs[0]
    if len(parts := joined(image)) == 1 or not all(map(comes_from_a_kernel, parts)) or not suits_norms(image):
        return
    ones, edit = np.ones((1, shape_of(image)[1]), np.float32), editor_at(image)
    if (reader := next(filter(batch_norm, image.consumers()), None)) and (norm := batch_norm(reader)):
        tail = _Tail(*activation_after(reader.outputs[0]), gives_joined=only_reader(image) is None)
        normed, *copies = _normalised(edit, norm, tail)
        take_over(editor_at(tail.result), tail.result, normed)
    else:  # adding minus zero keeps the sign of a zero
        copies = _normalised(edit, ScaleAndShift(image, ones, ones * -0.0), _Tail(image, IDENTITY))
    for copy in copies:
        take_over(edit, image, copy)


def fitting_norm(node: ir.Node | None) -> NormNode | None:
    """Returns a node's norm if it is marked and the kernels can compute it, and else None."""
    if not is_marked(node) or (norm := normalisation(node)) is None or norm.source.dtype not in HALVES:
        return None
    return norm if len(norm.scale) <= 8 * THREADS and suits_kernels(norm.source) else None


def is_normed(image: ir.Value) -> bool:
    """Whether a norm needs the image's moments, by itself or joined with another image."""
    wholes = [image, *(value for node in image.consumers() for value in node.outputs if image in _joined_images(value))]
    return any(fitting_norm(node) for whole in wholes for node in whole.consumers()) or bool(means_of(image))


def scale_and_shift(edit: Editor, norm: Scaling) -> list[ir.Value]:
    """Returns a norm's scale and shift for each sample and channel, and adds the kernels that compute them."""
    if isinstance(norm, ScaleAndShift):
        return [edit.constant(each) if isinstance(each, np.ndarray) else each for each in (norm.scale, norm.shift)]
    parts = (norm.source,) if isinstance(norm, Excitation) else _joined_images(norm.source)
    moments = [_given_moments(part) or _moments(edit, part) for part in parts]
    outputs = [edit.value(ir.DataType.FLOAT, shape_of(norm.source)[:2]) for _ in range(2)]
    if isinstance(norm, Excitation):
        add_kernel(edit, excitation_kernel(norm), [*moments, *parts], outputs)
    else:
        add_kernel(edit, affine_kernel(norm, shape_of(parts[0])[1]), [*(*moments, None)[:2], parts[0]], outputs)
    return outputs


def _joined_images(image: ir.Value) -> tuple[ir.Value, ...]:
    """Returns the images whose moments make up those of this one."""
    parts = joined(image)
    return parts if all(map(can_be_channels_last, parts)) else (image,)


def _pays(norm: NormNode, tail: _Tail, timer: LayerTimer) -> bool:
    """Whether the graph is cut here anyway, or the pass that it saves takes longer than a cut."""
    is_cut = any(map(comes_from_a_kernel, _joined_images(norm.source))) or any(map(kernel_of, tail.result.consumers()))
    return is_cut or timer.floor(0, elements(norm.source)) > CUT


def _tail(normed: ir.Value) -> _Tail:
    activated, activation = activation_after(normed)
    total, addend = sum_after(activated)
    if addend is None or activated is not normed:
        return _Tail(total, activation, addend, adds_last=addend is not None)
    return _Tail(*activation_after(total), addend, fitting_norm(private_producer(addend)))


def _normalised(edit: Editor, norm: Scaling, tail: _Tail) -> list[ir.Value]:
    operands: list[ir.Value | None] = [*(*_joined_images(norm.source), None)[:2], *scale_and_shift(edit, norm)]
    if second := tail.addend_norm:
        operands += [second.source, *scale_and_shift(edit, second)]
    else:
        operands += [tail.addend, None, None]
    first_chunks = shape_of(operands[0])[1] // 8
    settings = NormaliseSettings(
        first_chunks, tail.addend is not None, tail.adds_last, second is not None, tail.activation, tail.gives_joined
    )
    results = [edit.value(norm.source.dtype, shape_of(norm.source)) for _ in range(1 + tail.gives_joined)]
    add_kernel(edit, normalise_kernel(norm.source, settings), operands, results)
    return results


def _scaled(edit: Editor, norm: NormNode) -> ir.Value:
    """Has the backend apply a norm's scale and shift, for an image whose channels come first."""
    assert norm.source.dtype is not None
    shape = shape_of(norm.source)
    scale, shift = (edit.reshape(value, [shape[1], *[1] * len(shape[2:])]) for value in scale_and_shift(edit, norm))
    scaled = edit.node("Mul", [edit.cast(norm.source, ir.DataType.FLOAT), scale], shape)
    return edit.cast(edit.node("Add", [scaled, shift], shape), norm.source.dtype)


def _take_means(image: ir.Value, mean: ir.Node, mean_square: ir.Node) -> None:
    wide, shape = mean.inputs[0], shape_of(mean.outputs[0])
    assert wide is not None
    edit = editor_at(wide)
    results = [edit.value(ir.DataType.FLOAT, shape) for _ in range(2)]
    add_kernel(edit, means_kernel(shape[1:]), [_given_moments(image) or _moments(edit, image), None, image], results)
    for node, result in zip((mean, mean_square), results, strict=True):
        editor_at(node.outputs[0]).replace_with(result)


def _given_moments(image: ir.Value) -> ir.Value | None:
    node = image.producer()
    has_them = (
        node
        and kernel_of(node)
        and len(node.outputs) > 1
        and node.outputs[1].dtype != image.dtype
        and shape_of(node.outputs[1])[1] != 0
    )
    return node.outputs[1] if node and has_them else None


def _moments(edit: Editor, image: ir.Value) -> ir.Value:
    batch, channels, *_ = shape_of(image)
    moments = edit.value(ir.DataType.FLOAT, [batch, None, channels, 2])
    add_kernel(edit, moments_kernel(image), [image], [moments])
    return moments
