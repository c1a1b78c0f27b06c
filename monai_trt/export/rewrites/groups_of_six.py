"""A group norm with 6 channels a group, as one with 12 over pairs of voxels.

TensorRT-RTX has a fused kernel for 12 but not for 6, which MAISI's UNet has where it joins 128 and 64 channels.
"""

import numpy as np
import onnx_ir as ir

from .editing import Editor, replace_nodes
from .matching import constant, is_image, shape_of


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if (node.domain, node.op_type) != ("", "GroupNormalization"):
        return None
    source, *given = node.inputs
    affine = [tensor.numpy() for value in given if (tensor := constant(value)) is not None]
    if source is None or not is_image(source):
        return None
    _, channels, *sizes, length = shape_of(source)
    groups = node.attributes.get_int("num_groups", 0)
    # Before opset 21, the scale and the bias were a group's, not a channel's.
    if channels != 6 * groups or length % 2 or [array.shape for array in affine] != [(channels,)] * 2:
        return None

    def swapped(value: ir.Value, inner: list[int], shape: list[int]) -> ir.Value:
        split = edit.reshape(edit.channels_last(value), [*sizes, length // 2, *inner, 6])
        rank = len(shape_of(split))
        return edit.channels_first(edit.reshape(edit.transpose(split, [*range(rank - 3), -2, -3, -1]), shape))

    pairs = swapped(source, [2, groups], [*sizes, length // 2, 2 * channels])
    twice = [np.tile(array.reshape(groups, 6), 2).reshape(-1) for array in affine]
    normed = edit.node("GroupNormalization", [pairs, *twice], shape_of(pairs), **node.attributes)
    return swapped(normed, [groups, 2], [*sizes, length, channels])
