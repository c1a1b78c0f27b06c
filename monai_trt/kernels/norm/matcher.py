"""Finds the norms that suit the kernels, and puts those in the place of each and of its neighbours.

A convolution of ours stands in for the first kernel if it gives the image, and for the last if it reads the result.
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import (
    NormNode,
    is_a,
    is_image,
    is_marked,
    normalisation,
    private_producer,
    shape_of,
    voxels,
)
from monai_trt.kernels.neighbours import Activation, activation_after, sum_after
from monai_trt.kernels.nodes import HALVES, add_kernel, can_be_channels_last, editor_at, kernel_of, take_over
from monai_trt.kernels.norm.settings import THREADS, NormaliseSettings, affine_kernel, moments_kernel, normalise_kernel

# Below these sizes, a cut between engines costs about as much as the kernels gain.
LEAST_ELEMENTS = {"InstanceNormalization": 2**23, "GroupNormalization": 2**25}


@dataclass(frozen=True)
class _Tail:
    """What the last kernel takes in after its norm."""

    result: ir.Value
    activation: Activation
    addend: ir.Value | None = None
    addend_norm: NormNode | None = None  # that gives the addend
    adds_last: bool = False


def suits(node: ir.Node) -> bool:
    found = normalisation(node)
    return found is not None and voxels(found.source) * len(found.scale) >= LEAST_ELEMENTS[node.op_type]


def place(model: ir.Model) -> None:
    taken: set[ir.Node | None] = set()
    for node in list(model.graph):
        if node not in taken and (norm := fitting_norm(node)) and (is_marked(node) or _given_moments(norm.source)):
            tail = _tail(node.outputs[0])
            if tail.addend and tail.addend_norm:
                taken.add(tail.addend.producer())
            edit = editor_at(tail.result)
            take_over(edit, tail.result, _normalised(edit, norm, tail))


def _tail(normed: ir.Value) -> _Tail:
    activation = activation_after(normed)
    total, addend = sum_after(activation.result)
    if addend is None or not can_be_channels_last(normed):
        return _Tail(activation.result, activation)
    if activation.result is not normed:
        return _Tail(total, activation, addend, adds_last=True)
    activation, second = activation_after(total), fitting_norm(private_producer(addend))
    return _Tail(activation.result, activation, addend, second)


def fitting_norm(node: ir.Node | None) -> NormNode | None:
    if (norm := normalisation(node)) is None or norm.source.dtype not in HALVES:
        return None
    row = math.lcm(len(norm.scale), 8)
    return norm if row <= 8 * THREADS and math.prod(shape_of(norm.source)[1:]) % row == 0 else None


def scale_and_shift(edit: Editor, norm: NormNode, image: ir.Value) -> list[ir.Value]:
    """`image` is the norm's source, or a wider form of it."""
    batch, channels = shape_of(norm.source)[:2]
    moments = _given_moments(norm.source) or _moments(edit, image, channels)
    outputs = [edit.value(ir.DataType.FLOAT, [batch, channels]) for _ in range(2)]
    add_kernel(edit, affine_kernel(norm, parts=shape_of(moments)[1]), [moments], outputs)
    return outputs


def _normalised(edit: Editor, norm: NormNode, tail: _Tail) -> ir.Value:
    (_, channels, *sizes), fits = shape_of(norm.source), can_be_channels_last(norm.source)
    image = (_before_regrouping(norm.source) or norm.source) if fits else _widened(edit, norm.source)
    operands: list[ir.Value | None] = [image, *scale_and_shift(edit, norm, image)]
    if second := tail.addend_norm:
        operands += [second.source, *scale_and_shift(edit, second, second.source)]
    else:
        operands += [tail.addend, None, None]
    settings = NormaliseSettings(
        channels,
        adds=tail.addend is not None,
        adds_last=tail.adds_last,
        scales_addend=second is not None,
        slope=tail.activation.slope,
        silu=tail.activation.silu,
    )
    result = edit.value(image.dtype, shape_of(norm.source if fits else image))
    add_kernel(edit, normalise_kernel(image, settings), operands, [result])
    return result if fits else edit.channels_first(edit.reshape(edit.channels_last(result), [*sizes, channels]))


def _widened(edit: Editor, image: ir.Value) -> ir.Value:
    """As a 2D image whose pixels hold enough voxels for 8 to divide their channels."""
    _, channels, *sizes = shape_of(image)
    row = math.lcm(channels, 8)
    return edit.channels_first(edit.reshape(edit.channels_last(image), [1, math.prod(sizes) * channels // row, row]))


def _before_regrouping(image: ir.Value) -> ir.Value | None:
    """A wider image with the same bytes, as `narrow_convolution` gives. TensorRT would copy the one to the other."""
    (_, channels, *sizes), wide = shape_of(image), image
    first, last = [0, len(sizes) + 1, *range(1, len(sizes) + 1)], [0, *range(2, len(sizes) + 2), 1]
    for op_type, order in [("Transpose", first), ("Reshape", []), ("Transpose", last)]:
        node = wide.producer()
        if node is None or not is_a(node, op_type) or list(node.attributes.get_ints("perm", [])) != order:
            return None
        (wide, *_) = filter(None, node.inputs)
    fits = is_image(wide) and shape_of(wide)[1] in range(channels, 8 * THREADS + 1, channels)
    return wide if fits and math.prod(shape_of(wide)[1:]) == channels * math.prod(sizes) else None


def _given_moments(image: ir.Value) -> ir.Value | None:
    node = image.producer()
    return (
        node.outputs[1] if node and kernel_of(node) and len(node.outputs) > 1 and shape_of(node.outputs[1])[1] else None
    )


def _moments(edit: Editor, image: ir.Value, channels: int) -> ir.Value:
    kernel, (batch, row, *_) = moments_kernel(image), shape_of(image)
    moments = edit.value(ir.DataType.FLOAT, [batch, kernel.blocks[0] * row // channels, channels, 2])
    add_kernel(edit, kernel, [image], [moments])
    return moments
