"""Puts a kernel in the place of each convolution and its neighbours, or cuDNN, or leaves it to the backend."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import onnx_ir as ir

from monai_trt.errors import BuildError
from monai_trt.graph.matching import has_fixed_sizes, shape_of
from monai_trt.graph.sizes import usual_shape
from monai_trt.kernels.choice import LayerTimer, report, size_class
from monai_trt.kernels.convolution import cudnn
from monai_trt.kernels.convolution.fusion import Region, regions
from monai_trt.kernels.convolution.layer import layer_of
from monai_trt.kernels.convolution.nodes import alone, kernel_nodes
from monai_trt.kernels.convolution.search import KernelFamily, Offers, fastest_way, floor_of, operations
from monai_trt.kernels.convolution.variant import Variant
from monai_trt.kernels.nodes import Kernel, editor_at, kernel_of, take_over
from monai_trt.kernels.norm.excitation import excitation_at
from monai_trt.kernels.norm.matcher import scale_and_shift
from monai_trt.reporting import Log

# Operations of a graph and of a layer, below which compiling would cost more than any number of calls gain.
LEAST_WORK, LEAST_OF_A_LAYER = 10**9, 4 * 10**6
_NEGLIGIBLE_SHARE = 0.015  # of the least time of all layers, which is about half of their real time


def place(model: ir.Model, families: tuple[KernelFamily, ...], timer: LayerTimer, log: Log) -> None:
    """Replaces each convolution for which a kernel of ours or cuDNN is fastest, in place."""
    excitations = filter(None, map(excitation_at, model.graph))  # whose layers have a kernel of their own
    taken = {layer.node for each in excitations for layer in (each.first, each.second)}
    nodes = (node for node in model.graph if node not in taken)
    found = {node: work for node in nodes if (work := operations(node)) and _is_worth_a_kernel(node, work)}
    if sum(found.values()) < LEAST_WORK:
        return
    search, threads = partial(fastest_way, families=families, timer=timer), timer.threads
    likely = [(_kind(*layer), layer) for layer in _likely_offers(found)]
    counts = Counter(kind for kind, _ in likely)
    total = cache(lambda: sum(floor_of(node, timer) for node in found))  # asked for once the first kernels compile

    def negligible(kind: tuple[Any, ...]) -> float:
        return _NEGLIGIBLE_SHARE * total() / counts[kind]

    searches = {
        kind: threads.submit(partial(search, *layer, negligible=partial(negligible, kind)))
        for kind, layer in dict(likely).items()
    }
    ways = dict(zip(searches, log.results("Timing kernels", list(searches.values())), strict=True))
    chosen = [_applied(way, offers) for kind, (_, offers) in likely if isinstance(way := ways[kind], Variant)]
    list(threads.map(lambda pair: _compiles(pair[0], pair[1], log), chosen))  # side by side

    for node in found:
        if (kind := _kind(node, offers := _offers(node))) not in ways:
            ways[kind] = search(node, offers)
        way = ways[kind]
        if isinstance(way, Variant) and not _compiles(*_applied(way, offers), log):
            way = search(node, {})
        if isinstance(way, Variant):
            _fuse(*_applied(way, offers))
        elif way == "cudnn":
            cudnn.put(node)


def _is_worth_a_kernel(node: ir.Node, work: int) -> bool:
    """The backend would compile a layer of changing sizes again at each of them."""
    return work >= LEAST_OF_A_LAYER or not has_fixed_sizes(node.outputs[0])


def _offers(node: ir.Node, takes_sum: bool = True) -> Offers:
    layer = layer_of(node)
    return {region.fusion: region for region in regions(node, layer, takes_sum)} if layer else {}


def _likely_offers(nodes: Iterable[ir.Node]) -> Iterator[tuple[ir.Node, Offers]]:
    """The first of two convolutions that are added will take in their sum, if it gets a kernel."""
    results: set[ir.Value] = set()
    for node in nodes:
        own = {region.result for region in _offers(node).values()}
        yield node, _offers(node, takes_sum=results.isdisjoint(own))
        results |= own


def _kind(node: ir.Node, offers: Offers) -> tuple[Any, ...]:
    """Layers that differ only in their activations, and in what follows their sums, share one search."""
    return size_class(node), *(
        (each.shares, bool(each.before), bool(each.last or each.gives_moments)) for each in offers
    )


def _applied(variant: Variant, offers: Offers) -> tuple[Region, Variant]:
    """The variant, for a layer of the kind that it was found for."""
    fusion = next(each for each in offers if bool(each.before) == bool(variant.fusion.before))
    return offers[fusion], replace(variant, fusion=fusion)


def _compiles(region: Region, variant: Variant, log: Log) -> bool:
    """Whether a variant compiles here. It may have been timed with another activation, or in an earlier process."""
    try:
        nodes = alone(region, variant, usual_shape(region.layer.source))
        return all(kernel.code() for kernel in map(kernel_of, nodes) if isinstance(kernel, Kernel))
    except BuildError as error:
        report(error, log)
        return False


def _fuse(region: Region, variant: Variant) -> None:
    edit = editor_at(region.result)
    affine = scale_and_shift(edit, region.norm) if region.norm else [None, None]
    sources = (*region.sources, None)[:2]
    nodes = kernel_nodes(region, variant, [*sources, *affine, region.addend], shape_of(region.result), edit.value)
    for node in nodes:
        edit.insert(node)
    take_over(edit, region.result, nodes[-1].outputs[0])
