"""The transposed convolution of MONAI's UNet (kernel 3, stride 2) is a convolution with kernel 2, and a shuffle.

In 3D only 27 of its 64 taps are not zero, so it pays only where transposed convolutions are slow.
"""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import convolution
from monai_trt.graph.rewrites.subpixel import subpixel_convolution

# y[2i] = w1 x[i], and y[2i + 1] = w2 x[i] + w0 x[i + 1]
_TAPS = np.array([[[0, 1, 0], [0, 0, 0]], [[0, 0, 1], [1, 0, 0]]])


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    found = convolution(node, "ConvTranspose", kernel=3, stride=2, padding=1, output_padding=1)
    return None if found is None else subpixel_convolution(edit, found, _TAPS, padding=(0, 1))
