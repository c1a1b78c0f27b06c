"""Exact rewrites of the fp32 graph, into forms that TensorRT runs faster. Each returns how many places it changed."""

from collections.abc import Callable, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from monai_trt.graph.rewrites import (
    aligned_keys,
    constants,
    deep_convolution,
    groups_of_six,
    linear_into_convolution,
    linear_upsampling,
    narrow_convolution,
    nearest_into_convolution,
    nearest_upsampling,
    odd_projection,
    single_key,
    single_slope,
    transposed_convolution,
    transposed_convolution_3,
    unfused_attention,
)

Rewrites = Mapping[str, Callable[[ir.Model], int]]  # in the order in which they run

PLAIN: Rewrites = {"constants": constants.rewrite}  # first in every list, since the others need constant weights
FOR_FP32: Rewrites = {**PLAIN, "unfused_attention": unfused_attention.rewrite}
GENERAL: Rewrites = {
    **PLAIN,
    "single_key": single_key.rewrite,
    "single_slope": single_slope.rewrite,
    "aligned_keys": aligned_keys.rewrite,
    "transposed_convolution": transposed_convolution.rewrite,
    "transposed_convolution_3": transposed_convolution_3.rewrite,
    "nearest_into_convolution": nearest_into_convolution.rewrite,
    "linear_into_convolution": linear_into_convolution.rewrite,
    "linear_upsampling": linear_upsampling.rewrite,  # these two take the Resize nodes that are left
    "nearest_upsampling": nearest_upsampling.rewrite,
}
# These suit what TensorRT-RTX does well on Hopper. They add work, so elsewhere they may lose.
FOR_HOPPER: Rewrites = {
    "narrow_convolution": narrow_convolution.rewrite,
    "deep_convolution": deep_convolution.rewrite,
    "odd_projection": odd_projection.rewrite,
    "groups_of_six": groups_of_six.rewrite,
}


def apply_rewrites(model: ir.Model, rewrites: Rewrites) -> dict[str, int]:
    """Changes the model, and returns how many places each rewrite changed."""
    changes = {}
    for name, rewrite in rewrites.items():
        changes[name] = rewrite(model)
        RemoveUnusedNodesPass()(model)
    return changes
