"""Shares a graph out between our kernels and TensorRT.

Nodes are marked in the fp32 graph, so that later rewrites leave them, and replaced once it has its precision.
A marked matmul or convolution sums in fp32, in a kernel of ours or else in TensorRT.
"""

from functools import partial
from itertools import product

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from monai_trt.graph.matching import KERNEL_MARK, has_subgraphs, is_marked, normalisation
from monai_trt.graph.precision import matmuls_and_convs
from monai_trt.graph.sizes import note_ranges
from monai_trt.kernels.attention import matcher as attention
from monai_trt.kernels.choice import LayerTimer, report
from monai_trt.kernels.convolution import matcher as convolution
from monai_trt.kernels.convolution.search import FOR_HOPPER, PORTABLE
from monai_trt.kernels.doubling import matcher as doubling
from monai_trt.kernels.doubling import mixing
from monai_trt.kernels.nodes import NoCompiler, kernel_of
from monai_trt.kernels.norm import matcher as norm
from monai_trt.kernels.partition import groups, views
from monai_trt.kernels.pooling import matcher as pooling
from monai_trt.options import Profile
from monai_trt.reporting import Log


def mark(model: ir.Model) -> int:
    """Marks the layers that a kernel may replace, and returns how many."""
    nodes = [*matmuls_and_convs(model.graph), *filter(normalisation, model.graph)]
    for node in nodes:
        node.metadata_props[KERNEL_MARK] = "1"
    return len(nodes)


def with_kernels(
    model: ir.Model, profiles: tuple[Profile, ...], on_hopper: bool, timer: LayerTimer, log: Log
) -> ir.Model | None:
    """A copy of a lowered graph with kernel nodes, or None if it would have none."""
    if has_subgraphs(model.graph) or not any(map(is_marked, model.graph)):
        return None
    model = model.clone()
    note_ranges(model.graph, profiles)
    for place in (
        partial(attention.start_timing, model, on_hopper, timer),
        partial(mixing.place, model),
        partial(convolution.place, model, FOR_HOPPER if on_hopper else PORTABLE, timer, log),
        partial(attention.place, model, on_hopper, timer),
        partial(norm.place, model, timer),  # for those that no convolution has taken in
        partial(groups.place, model, on_hopper, timer, log),
        partial(attention.place_between_kernels, model, on_hopper, timer),
        partial(views.place_images, model),
        partial(norm.place, model, timer),  # for those that now follow a kernel
        partial(_place_followers, model),
        partial(views.place, model),
    ):
        try:
            place()
        except NoCompiler as error:
            report(error, log)
        RemoveUnusedNodesPass()(model)
    return model if any(map(kernel_of, model.graph)) else None


def _place_followers(model: ir.Model) -> None:
    """Gives kernels to the simple layers that follow one. Each may have followers in turn."""
    followers = doubling.put, pooling.put, norm.put_batch_norm, norm.put_excitation, norm.put_join
    for node, put in product(list(model.graph), followers):
        if _is_live(node):
            put(node)


def _is_live(node: ir.Node) -> bool:
    """A kernel that takes in a layer's activation leaves that layer's own node behind."""
    readers = node.successors()
    is_read = any(value.is_graph_output() for value in node.outputs) or any(each.graph is not None for each in readers)
    return node.graph is not None and is_read
