"""Exact rewrites of the fp32 graph, into forms that TensorRT runs faster. Each returns how many places it changed."""

from collections.abc import Callable, Collection

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from . import (
    aligned_keys,
    constants,
    deep_convolution,
    few_inputs,
    groups_of_six,
    linear_into_convolution,
    linear_upsampling,
    narrow_convolution,
    nearest_into_convolution,
    nearest_upsampling,
    odd_projection,
    own_kernels,
    single_key,
    single_slope,
    transposed_convolution,
    transposed_convolution_3,
)

__all__ = ["GENERAL", "REWRITES", "apply_rewrites"]

# Folding comes first, since the others need constant weights. The last two take the Resize nodes that are left.
GENERAL: dict[str, Callable[[ir.Model], int]] = {
    "constants": constants.rewrite,
    "single_key": single_key.rewrite,
    "single_slope": single_slope.rewrite,
    "aligned_keys": aligned_keys.rewrite,
    "transposed_convolution": transposed_convolution.rewrite,
    "transposed_convolution_3": transposed_convolution_3.rewrite,
    "nearest_into_convolution": nearest_into_convolution.rewrite,
    "linear_into_convolution": linear_into_convolution.rewrite,
    "linear_upsampling": linear_upsampling.rewrite,
    "nearest_upsampling": nearest_upsampling.rewrite,
}
# The others suit the kernels that TensorRT-RTX has for Hopper. They add work, so elsewhere they may lose.
REWRITES = GENERAL | {
    "few_inputs": few_inputs.rewrite,
    "own_kernels": own_kernels.rewrite,
    "narrow_convolution": narrow_convolution.rewrite,
    "deep_convolution": deep_convolution.rewrite,
    "odd_projection": odd_projection.rewrite,
    "groups_of_six": groups_of_six.rewrite,
}


def apply_rewrites(model: ir.Model, names: Collection[str]) -> dict[str, int]:
    """Runs the named rewrites in the order of REWRITES, and returns how many places each changed."""
    changes = {}
    for name in sorted(set(names), key=list(REWRITES).index):
        changes[name] = REWRITES[name](model)
        RemoveUnusedNodesPass()(model)
    return changes
