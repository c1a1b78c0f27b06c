"""A convolution with few channels, as one that takes and gives several voxels at a time.

Hopper's fast kernels work on at least 32 input and 64 output channels, and fill up with zeros what is narrower. So a
run of voxels along the last axis becomes one wide voxel, and each step computes a whole block of outputs.
"""

import math

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import convolution, is_fused_into_output, is_marked, shape_of, voxels

LEAST_VOXELS = 2**16  # below this, the shuffles cost more than the convolution gains
_INPUTS, _OUTPUTS = 32, 64
_FEW_OUTPUTS = 4


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    found = convolution(node, "Conv", kernel=3, stride=1, padding=1)
    if found is None or is_marked(node) or voxels(found.source) < LEAST_VOXELS:
        return None
    outputs, inputs = found.weight.shape[:2]
    if outputs > _FEW_OUTPUTS and is_fused_into_output(node.outputs[0]):  # with the shuffle, that kernel is slow
        return None
    sizes = shape_of(found.source)[2:]
    run = _INPUTS // inputs if _INPUTS % inputs == 0 else 1
    if (inputs < _INPUTS and run == 1) or sizes[-1] % run or math.prod(block := _block(sizes, run, outputs)) == 1:
        return None

    source = found.source
    if run > 1:
        source = edit.channels_first(edit.reshape(edit.channels_last(source), [*sizes[:-1], sizes[-1] // run, _INPUTS]))
    bias = None if found.bias is None else np.tile(found.bias, math.prod(block))
    blocks = edit.convolution(source, _block_weights(found.weight, block, run), bias, [*block[:-1], block[-1] // run])

    rank = len(sizes)
    result = edit.channels_last(blocks)
    if math.prod(block[:-1]) > 1:
        result = edit.reshape(result, [*shape_of(blocks)[2:], *block, outputs])
        result = edit.transpose(result, [0, *(axis + side for axis in range(1, rank + 1) for side in (0, rank)), -1])
    return edit.channels_first(edit.reshape(result, [*sizes, outputs]))


def _block(sizes: list[int], run: int, outputs: int) -> list[int]:
    """It grows along its shortest side, since a cube reads the fewest inputs for its outputs."""
    block = [*[1] * (len(sizes) - 1), run]
    while 2 * math.prod(block) * outputs <= _OUTPUTS:
        if not (axes := [axis for axis in reversed(range(len(sizes))) if sizes[axis] % (2 * block[axis]) == 0]):
            break
        block[min(axes, key=block.__getitem__)] *= 2
    return block


def _block_weights(weight: np.ndarray, block: list[int], run: int) -> np.ndarray:
    """A copy of the kernel at each place in the block, over the block and a margin of one wide voxel."""
    outputs, inputs = weight.shape[:2]
    window = [side + 2 for side in block[:-1]]
    wide = np.zeros((*block, outputs, inputs, *window, block[-1] + 2 * run), weight.dtype)
    for place in np.ndindex(*block):
        starts = [*place[:-1], place[-1] + run - 1]
        wide[*place, :, :, *(slice(start, start + 3) for start in starts)] = weight
    wide = wide.reshape(-1, inputs, *window, block[-1] // run + 2, run)
    return np.moveaxis(wide, -1, 1).reshape(len(wide), run * inputs, *window, -1)
