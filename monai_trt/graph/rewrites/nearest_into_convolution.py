"""Nearest doubling and a convolution with kernel 3 are one with kernel 2 and a shuffle: 8/27 of the work in 3D."""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import upsampled_convolution
from monai_trt.graph.rewrites.subpixel import subpixel_convolution

# y[2i - 1] = (w0 + w1) x[i - 1] + w2 x[i], and y[2i] = w0 x[i - 1] + (w1 + w2) x[i]
# These two read the same inputs, so one convolution gives all phases, and one output too many at either end.
_TAPS = np.array([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if (found := upsampled_convolution(node, "nearest")) is None:
        return None
    result = subpixel_convolution(edit, found, _TAPS, padding=(1, 1))
    return edit.slice(result, dict.fromkeys(range(2, found.weight.ndim), (1, -1)))
