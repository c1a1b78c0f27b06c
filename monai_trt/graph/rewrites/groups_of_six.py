"""A group norm with 6 channels a group, as one with 12 over pairs of voxels.

TensorRT-RTX has a fused kernel for 12 but not for 6, which MAISI's UNet has where it joins 128 and 64 channels.
"""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import is_marked, normalisation, shape_of


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if (found := normalisation(node)) is None or is_marked(node):
        return None
    source, groups, affine = found.source, found.groups, [found.scale, found.bias]
    _, channels, *sizes, length = shape_of(source)
    if channels != 6 * groups or length % 2:
        return None

    def swapped(value: ir.Value, inner: list[int], shape: list[int]) -> ir.Value:
        split = edit.reshape(edit.channels_last(value), [*sizes, length // 2, *inner, 6])
        rank = len(shape_of(split))
        return edit.channels_first(edit.reshape(edit.transpose(split, [*range(rank - 3), -2, -3, -1]), shape))

    pairs = swapped(source, [2, groups], [*sizes, length // 2, 2 * channels])
    twice = [np.tile(array.reshape(groups, 6), 2).reshape(-1) for array in affine]
    normed = edit.node("GroupNormalization", [pairs, *twice], shape_of(pairs), **node.attributes)
    return swapped(normed, [groups, 2], [*sizes, length, channels])
