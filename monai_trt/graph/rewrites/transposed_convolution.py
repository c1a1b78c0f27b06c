"""A transposed convolution is a plain one that gives the phases as channels, and a shuffle.

TensorRT runs that faster, and TensorRT-RTX has no kernel for a transposed one with few channels before a cast.
"""

import math

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import dense_convolution, has_fixed_sizes, shape_of
from monai_trt.graph.phases import phase_weights


def rewrite(model: ir.Model) -> int:
    """Replaces each transposed convolution without groups or dilation with a convolution and a shuffle."""
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if (found := dense_convolution(node, "ConvTranspose")) is None or not has_fixed_sizes(found.source):
        return None
    rank, channels, attributes = found.weight.ndim - 2, len(found.weight), node.attributes
    strides, pads = attributes.get_ints("strides", [1] * rank), attributes.get_ints("pads", [0] * 2 * rank)
    extras = attributes.get_ints("output_padding", [0] * rank)
    cuts = [  # at the end of each axis, where the kernel was filled up to whole strides
        pad - extra + -taps % stride
        for pad, extra, taps, stride in zip(pads[rank:], extras, found.weight.shape[2:], strides, strict=True)
    ]
    if min(cuts) < 0:
        return None
    weight = phase_weights(found.weight, strides)
    weight = weight.reshape(-1, *weight.shape[rank + 1 :])
    bias = None if found.bias is None else np.tile(found.bias, math.prod(strides))
    phases = edit.convolution(found.source, weight, bias, [taps - 1 for taps in weight.shape[2:]])
    sizes = shape_of(phases)[2:]
    # The phases come before the channels, so that a channels-last layout moves whole voxels.
    split = edit.reshape(phases, [*strides, channels, *sizes])
    order = [0, rank + 1, *(axis for index in range(rank) for axis in (rank + 2 + index, 1 + index))]
    whole = edit.reshape(edit.transpose(split, order), [channels, *map(math.prod, zip(strides, sizes, strict=True))])
    bounds = {2 + axis: (pads[axis], -cut or None) for axis, cut in enumerate(cuts) if pads[axis] or cut}
    return edit.slice(whole, bounds) if bounds else whole
