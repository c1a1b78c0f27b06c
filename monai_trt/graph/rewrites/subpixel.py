"""A convolution at the low resolution that computes the 2, 4 or 8 outputs of each voxel as channels, and a shuffle."""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import ConvolutionNode, shape_of


def subpixel_convolution(
    edit: Editor, original: ConvolutionNode, taps: np.ndarray, padding: tuple[int, int]
) -> ir.Value:
    """Along each axis, `taps[phase, new, old]` is the share of the original's tap `old` in the tap `new`.

    Phase 0 gives the even outputs and phase 1 the odd ones. `padding` is the zeros before and after each axis.
    """
    rank, channels = original.weight.ndim - 2, len(original.weight)
    bias = None if original.bias is None else np.tile(original.bias, 2**rank)
    phases = edit.convolution(original.source, _phase_weights(original.weight, taps), bias, padding=padding)
    sizes = shape_of(phases)[2:]
    # The phases come before the channels, so that a channels-last layout moves whole voxels.
    split = edit.reshape(phases, [*[2] * rank, channels, *sizes])
    order = [0, rank + 1, *(axis for index in range(rank) for axis in (rank + 2 + index, 1 + index))]
    return edit.reshape(edit.transpose(split, order), [channels, *(2 * size for size in sizes)])


def _phase_weights(weight: np.ndarray, taps: np.ndarray) -> np.ndarray:
    for _ in range(weight.ndim - 2):
        # Each turn mixes the last axis and moves it ahead of the other spatial ones; its phase joins the channels.
        weight = np.einsum("pnk,oi...k->poin...", taps.astype(weight.dtype), weight, optimize=True)
        weight = weight.reshape(-1, *weight.shape[2:])
    return weight
