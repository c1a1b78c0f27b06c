"""Shares a graph out between our kernels and TensorRT.

Nodes are marked in the fp32 graph, so that later rewrites leave them, and replaced once it has its precision.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from monai_trt.graph.matching import KERNEL_MARK, has_subgraphs, is_marked, samples
from monai_trt.graph.rewrites import Rewrites
from monai_trt.kernels.attention import matcher as attention
from monai_trt.kernels.convolution import few_inputs
from monai_trt.kernels.convolution import matcher as convolution
from monai_trt.kernels.nodes import NoCompiler, kernel_of
from monai_trt.kernels.norm import matcher as norm
from monai_trt.reporting import Log

_MATCHERS = (attention, convolution, norm)  # convolutions take in their norms, so they come first
_MOST_SAMPLES = 1024  # each gets blocks of its own, which small ones leave idle. CUDA stops at 65,535


def mark(model: ir.Model) -> int:
    """Marks the nodes for which a kernel of ours is faster."""
    if has_subgraphs(model.graph):
        return 0
    suited = [node for node in model.graph if any(matcher.suits(node) for matcher in _MATCHERS)]
    nodes = [node for node in suited if samples(node.inputs[0]) <= _MOST_SAMPLES]
    for node in nodes:
        node.metadata_props[KERNEL_MARK] = "1"
    return len(nodes)


FOR_KERNELS: Rewrites = {"few_inputs": few_inputs.rewrite, "own_kernels": mark}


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
