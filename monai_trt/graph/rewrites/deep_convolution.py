"""A convolution with many channels and few voxels, as one with three times the outputs and a third of the sums.

It has too few outputs to occupy a large GPU. Here each of the kernel's slices along the first axis gives channels of
its own, which are then shifted and added. The shorter sums also round less in fp16.
"""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import convolution, is_marked, shape_of, voxels

LEAST_INPUTS = 256
_MOST_RESULTS = 2**19


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if is_marked(node):
        return None
    if (found := convolution(node, "Conv", kernel=3, stride=1, padding=1)) is None:
        return None
    batch, inputs, depth, *_ = shape_of(found.source)
    outputs = len(found.weight)
    if not isinstance(batch, int) or inputs < LEAST_INPUTS or outputs * voxels(found.source) > _MOST_RESULTS:
        return None
    taps = edit.convolution(found.source, np.concatenate(np.split(found.weight, 3, 2)))
    terms = [edit.slice(taps, {1: (tap * outputs, (tap + 1) * outputs), 2: (tap, tap + depth)}) for tap in range(3)]
    return edit.biased(edit.sum(terms), found.bias)
