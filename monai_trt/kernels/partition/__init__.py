"""Shares a graph out between our kernels and TensorRT.

Nodes are marked in the fp32 graph, so that later rewrites leave them, and replaced once it has its precision.
"""

from functools import partial
from types import ModuleType

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from monai_trt.graph.matching import KERNEL_MARK, has_subgraphs, is_marked, samples
from monai_trt.graph.rewrites import Rewrites
from monai_trt.kernels.attention import matcher as attention
from monai_trt.kernels.convolution import few_inputs
from monai_trt.kernels.convolution import matcher as convolution
from monai_trt.kernels.nodes import MOST_SAMPLES, NoCompiler, kernel_of
from monai_trt.kernels.norm import matcher as norm
from monai_trt.kernels.tiled import matcher as tiled
from monai_trt.reporting import Log

_MATCHERS = (attention, convolution, tiled, norm)  # convolutions take in their norms, so they come first


def _mark(model: ir.Model, matchers: tuple[ModuleType, ...]) -> int:
    """Marks the nodes for which a kernel of ours is faster."""
    if has_subgraphs(model.graph):
        return 0
    suited = [node for node in model.graph if any(matcher.suits(node) for matcher in matchers)]
    nodes = [node for node in suited if samples(node.inputs[0]) <= MOST_SAMPLES]
    for node in nodes:
        node.metadata_props[KERNEL_MARK] = "1"
    return len(nodes)


PORTABLE_KERNELS: Rewrites = {"own_kernels": partial(_mark, matchers=(attention, norm))}
HOPPER_KERNELS: Rewrites = {
    "few_inputs": few_inputs.rewrite,
    "own_kernels": partial(_mark, matchers=(attention, convolution, norm)),
}


def with_kernels(model: ir.Model, log: Log) -> ir.Model | None:
    """A copy of a lowered graph with kernel nodes, or None if it would have none."""
    if not any(map(is_marked, model.graph)):
        return None
    model = model.clone()
    for matcher in _MATCHERS:
        try:
            matcher.place(model)
        except NoCompiler as error:
            log.info(f"{error} Some layers stay in TensorRT, which is slower.")
        RemoveUnusedNodesPass()(model)
    return model if any(map(kernel_of, model.graph)) else None
