"""A first 3D convolution, of 1, 2 or 4 channels, as one of 16: copies of them, with weights of zero.

That suits our own kernel, and with kernel 1 it suits TensorRT's too.
"""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, integers, replace_nodes
from monai_trt.graph.matching import convolution, has_subgraphs, shape_of
from monai_trt.kernels.convolution.matcher import is_slim

_CHANNELS = 16


def rewrite(model: ir.Model) -> int:
    return 0 if has_subgraphs(model.graph) else replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    found = convolution(node, "Conv", kernel=3, stride=1, padding=1)
    if (found := found or convolution(node, "Conv", kernel=1, stride=1, padding=0)) is None:
        return None
    (batch, inputs, *sizes), padding = shape_of(found.source), found.weight.shape[-1] // 2
    if inputs not in (1, 2, 4) or not is_slim(found.source, _CHANNELS, len(found.weight)):
        return None
    voxels, copies = edit.reshape(edit.channels_last(found.source), [*sizes, 1, inputs]), [_CHANNELS // inputs, inputs]
    repeated = edit.node("Expand", [voxels, integers(copies)], [batch, *sizes, *copies])
    source = edit.channels_first(edit.reshape(repeated, [*sizes, _CHANNELS]))
    weight = np.pad(found.weight, [(0, 0), (0, _CHANNELS - inputs), *[(0, 0)] * 3])
    return edit.convolution(source, weight, found.bias, padding=(padding, padding))
