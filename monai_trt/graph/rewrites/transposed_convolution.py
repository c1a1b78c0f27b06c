"""A transposed convolution with kernel = stride = 2 is a convolution with kernel 1, and a shuffle."""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import convolution
from monai_trt.graph.rewrites.subpixel import subpixel_convolution

# y[2i] = w0 x[i], and y[2i + 1] = w1 x[i]
_TAPS = np.array([[[1, 0]], [[0, 1]]])


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    found = convolution(node, "ConvTranspose", kernel=2, stride=2, padding=0)
    return None if found is None else subpixel_convolution(edit, found, _TAPS, padding=(0, 0))
