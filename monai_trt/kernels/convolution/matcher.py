"""Puts the fastest kernel in the place of each convolution and its neighbours, unless the backend is faster."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from monai_trt.graph.matching import is_marked, samples, shape_of
from monai_trt.kernels.choice import CUT, Stopwatch, fastest, is_near
from monai_trt.kernels.convolution import resident, streamed, tiled
from monai_trt.kernels.convolution.fusion import Fusion, Region, regions
from monai_trt.kernels.convolution.layer import layer_of
from monai_trt.kernels.convolution.variant import Variant
from monai_trt.kernels.nodes import HALVES, MOST_SAMPLES, editor_at, kernel_node, take_over
from monai_trt.kernels.norm.matcher import scale_and_shift

Family = Callable[[Fusion], Any]  # gives the variants for a fusion, the likeliest first
NewValue = Callable[[ir.DataType | None, Sequence[Any]], ir.Value]

PORTABLE: tuple[Family, ...] = (tiled.variants,)
FOR_HOPPER: tuple[Family, ...] = (resident.variants, streamed.variants, *PORTABLE)

# Operations of a graph and of a layer, below which compiling would cost more than any number of calls gain.
LEAST_WORK, LEAST_OF_A_LAYER = 10**9, 4 * 10**6
_WIDENED = 2  # the backend sums in fp32 at half the rate, at best


def place(model: ir.Model, families: tuple[Family, ...], stopwatch: Stopwatch) -> None:
    found = {node: offers for node in model.graph if (offers := _offers(node))}
    if sum(_operations(offers[0].fusion) for offers in found.values()) < LEAST_WORK:
        return
    choose = partial(_choose, families=families, stopwatch=stopwatch)
    distinct = {_key(offers): node for node, offers in found.items()}
    with stopwatch.threads() as threads:  # they compile side by side
        chosen = dict(zip(distinct, threads.map(choose, distinct.values()), strict=True))
    for node in found:
        offers = _offers(node)  # again, since an earlier kernel may have taken its sum
        if variant := chosen[_key(offers)] if _key(offers) in chosen else choose(node):
            _fuse(next(region for region in offers if region.fusion == variant.fusion), variant)


def _offers(node: ir.Node) -> list[Region]:
    layer = layer_of(node) if is_marked(node) else None
    if layer is None or layer.source.dtype not in HALVES or (batch := samples(layer.source)) > MOST_SAMPLES:
        return []
    return regions(node, layer) if batch * layer.geometry.operations >= LEAST_OF_A_LAYER else []


def _key(offers: list[Region]) -> tuple[Fusion, ...]:
    return tuple(region.fusion for region in offers)


def _operations(fusion: Fusion) -> int:
    return fusion.samples * fusion.geometry.operations


def _choose(node: ir.Node, families: tuple[Family, ...], stopwatch: Stopwatch) -> Variant | None:
    offers = {region.fusion: region for region in _offers(node)}
    whole = next(iter(offers))
    source, result = (whole.samples * count for count in whole.geometry.elements)

    def passes(*counts: int) -> float:
        return sum(stopwatch.floor(0, count) + CUT for count in counts if count)

    def seconds(variant: Variant) -> float:
        region = offers[variant.fusion]
        left_out = passes(2 * source * (variant.fusion != whole))
        return stopwatch.kernels(variant, partial(_alone, region, variant)) + left_out

    ways = (variant for family in families for fusion in offers for variant in family(fusion))
    best, ours = fastest(ways, seconds, stopwatch.floor(_operations(whole), whole.elements))
    reads = 2 * source * bool(whole.before or whole.second_inputs)
    left_out = passes(reads, 2 * result * bool(whole.last), result * whole.gives_moments) + CUT
    if is_near(ours, _WIDENED * stopwatch.floor(_operations(whole), source + result) + left_out):
        return best
    theirs = stopwatch.backend((whole.geometry, whole.samples), node) + left_out
    return best if ours < theirs else None


def _fuse(region: Region, variant: Variant) -> None:
    edit = editor_at(region.result)
    affine = scale_and_shift(edit, region.norm) if region.norm else [None, None]
    sources = (*region.sources, None)[:2]
    nodes = _nodes(region, variant, [*sources, *affine, region.addend], shape_of(region.result), edit.value)
    for node in nodes:
        edit.insert(node)
    take_over(edit, region.result, nodes[-1].outputs[0])


def _alone(region: Region, variant: Variant) -> list[ir.Node]:
    """The nodes on values of their own, for timing."""
    names, batch = iter("abcdefghi"), region.fusion.samples

    def new(dtype: ir.DataType | None, shape: Sequence[Any]) -> ir.Value:
        return ir.val(next(names), dtype, ir.Shape([batch, *shape[1:]]))

    source, second, addend = (
        value and new(value.dtype, shape_of(value)) for value in (*(*region.sources, None)[:2], region.addend)
    )
    affine = [region.norm and new(ir.DataType.FLOAT, [batch, region.layer.geometry.inputs]) for _ in range(2)]
    return _nodes(region, variant, [source, second, *affine, addend], shape_of(region.result), new)


def _nodes(region: Region, variant: Variant, operands: list[Any], shape: list[Any], new: NewValue) -> list[ir.Node]:
    fusion, nodes, (batch, outputs, *sizes) = variant.fusion, [], shape
    if variant.splits > 1:
        shares = new(ir.DataType.FLOAT, [batch, variant.splits, math.prod(sizes), variant.padded_outputs])
        unused = new(ir.DataType.FLOAT, [batch, 0])
        nodes.append(kernel_node(variant.kernel(region.layer), [*operands[:4], None], [shares, unused]))
        variant, operands = tiled.Finish.of(variant), [shares, None, None, None, operands[4]]
    moments = new(ir.DataType.FLOAT, [batch, fusion.gives_moments * variant.parts, outputs, 2])
    return [*nodes, kernel_node(variant.kernel(region.layer), operands, [new(fusion.dtype, shape), moments])]
