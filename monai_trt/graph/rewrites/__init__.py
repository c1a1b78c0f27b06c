"""Exact rewrites of the fp32 graph, into forms that TensorRT runs faster. Each returns how many places it changed.

ONNX Runtime gets PLAIN. TensorRT gets FOR_FP32 in fp32. In any other precision it gets GENERAL, and then
WITHOUT_KERNELS on the layers that no kernel of ours has taken.
"""

from collections.abc import Callable, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from monai_trt.graph.rewrites import (
    aligned_keys,
    batch_norm,
    constants,
    empty_padding,
    growing_joins,
    joint_projection,
    linear_into_convolution,
    linear_upsampling,
    nearest_into_convolution,
    nearest_upsampling,
    patch_embedding,
    single_key,
    single_slope,
    single_token,
    transposed_convolution,
    unfused_attention,
)

Rewrites = Mapping[str, Callable[[ir.Model], int]]  # in the order in which they run

PLAIN: Rewrites = {"constants": constants.rewrite}  # first in every list, since the others need constant weights
FOR_FP32: Rewrites = {**PLAIN, "unfused_attention": unfused_attention.rewrite}
GENERAL: Rewrites = {
    **PLAIN,
    "empty_padding": empty_padding.rewrite,
    "batch_norm": batch_norm.rewrite,
    "growing_joins": growing_joins.rewrite,
    "patch_embedding": patch_embedding.rewrite,
    "single_key": single_key.rewrite,
    "single_token": single_token.rewrite,
    "joint_projection": joint_projection.rewrite,
    "single_slope": single_slope.rewrite,
    "nearest_into_convolution": nearest_into_convolution.rewrite,
}
# Our own kernels need none of these, so they wait for what those leave over. They take any precision.
WITHOUT_KERNELS: Rewrites = {
    "aligned_keys": aligned_keys.rewrite,
    "linear_into_convolution": linear_into_convolution.rewrite,
    "linear_upsampling": linear_upsampling.rewrite,
    "nearest_upsampling": nearest_upsampling.rewrite,
    "transposed_convolution": transposed_convolution.rewrite,
}


def apply_rewrites(model: ir.Model, rewrites: Rewrites) -> dict[str, int]:
    """Changes the model, and returns how many places each rewrite changed."""
    changes = {}
    for name, rewrite in rewrites.items():
        changes[name] = rewrite(model)
        RemoveUnusedNodesPass()(model)
    return changes
