"""Kernels of our own for Hopper, which take the place of the nodes that the rewrite `own_kernels` has marked."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ....export.rewrites.own_kernels import is_marked
from . import attention, convolution, norm
from .nodes import NoCompiler, kernel_of

__all__ = ["kernel_of", "with_kernels"]


def with_kernels(model: ir.Model, log: Any) -> ir.Model | None:
    """A copy of a lowered graph with kernel nodes, or None if it would have none."""
    if not any(map(is_marked, model.graph)):
        return None
    model = model.clone()
    for place_kernels in (attention.place, convolution.place, norm.place):  # convolutions take in their norms
        try:
            place_kernels(model)
        except NoCompiler as error:
            log.info(f"{error} Some layers stay in TensorRT, which is slower.")
        RemoveUnusedNodesPass()(model)
    return model if any(map(kernel_of, model.graph)) else None
