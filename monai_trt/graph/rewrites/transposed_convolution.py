"""A transposed convolution with stride 2 is a plain one that gives the phases as channels, and a shuffle."""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import ConvolutionNode, convolution, is_marked, shape_of
from monai_trt.graph.phases import phase_weights

_FORMS = [(2, 0, 0), (3, 1, 1), (4, 1, 0)]  # the kernels, paddings and output paddings that double each size


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    for kernel, padding, extra in () if is_marked(node) else _FORMS:
        if found := convolution(node, "ConvTranspose", kernel=kernel, stride=2, padding=padding, output_padding=extra):
            result = _interleaved(edit, found, padding)
            return edit.slice(result, dict.fromkeys(range(2, found.weight.ndim), (1, -1))) if padding else result
    return None


def _interleaved(edit: Editor, found: ConvolutionNode, padding: int) -> ir.Value:
    rank, channels = found.weight.ndim - 2, len(found.weight)
    weight = phase_weights(found.weight, [2] * rank)
    bias = None if found.bias is None else np.tile(found.bias, 2**rank)
    phases = edit.convolution(found.source, weight.reshape(-1, *weight.shape[rank + 1 :]), bias, padding)
    sizes = shape_of(phases)[2:]
    # The phases come before the channels, so that a channels-last layout moves whole voxels.
    split = edit.reshape(phases, [*[2] * rank, channels, *sizes])
    order = [0, rank + 1, *(axis for index in range(rank) for axis in (rank + 2 + index, 1 + index))]
    return edit.reshape(edit.transpose(split, order), [channels, *(2 * size for size in sizes)])
