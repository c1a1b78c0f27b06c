"""A convolution with many channels and few voxels, as one with more outputs and shorter sums.

It has too few outputs to occupy a large GPU. Here each row of the kernel gives channels of its own, which are then
shifted and added. The shorter sums also round less in fp16.
"""

import numpy as np
import onnx_ir as ir

from .editing import Editor, replace_nodes
from .matching import convolution, shape_of, voxels

LEAST_INPUTS = 256
MOST_RESULTS = 2**19
AXES = 1


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    found = convolution(node, "Conv", kernel=3, stride=1, padding=1)
    if found is None or not isinstance(shape_of(found.source)[0], int):  # a large batch occupies the GPU as it is
        return None
    outputs, inputs = found.weight.shape[:2]
    if inputs < LEAST_INPUTS or outputs * voxels(found.source) > MOST_RESULTS:
        return None
    sizes = shape_of(found.source)[2:]
    places = list(np.ndindex(*[3] * AXES))
    rows = edit.convolution(
        found.source, np.concatenate([found.weight[:, :, *(slice(p, p + 1) for p in place)] for place in places])
    )
    terms = [
        edit.slice(
            rows, {1: (k * outputs, (k + 1) * outputs), **{2 + a: (p, p + sizes[a]) for a, p in enumerate(place)}}
        )
        for k, place in enumerate(places)
    ]
    return edit.biased(edit.sum(terms), found.bias)
