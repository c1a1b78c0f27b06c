"""Finds the fastest way to compute a convolution. Each variant that is timed takes up to a second to compile."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Literal

import onnx_ir as ir

from monai_trt.graph.matching import constant, has_fixed_sizes, is_a, is_marked, shape_of
from monai_trt.graph.sizes import usual_shape
from monai_trt.kernels.choice import CUT, LayerTimer, example, is_near
from monai_trt.kernels.convolution import cudnn, resident, sliding, stem, streamed, tiled
from monai_trt.kernels.convolution.fusion import Fusion, Region
from monai_trt.kernels.convolution.layer import Sizes
from monai_trt.kernels.convolution.nodes import alone
from monai_trt.kernels.convolution.variant import Variant
from monai_trt.kernels.neighbours import IDENTITY, activation_after
from monai_trt.kernels.nodes import HALVES, elements, suits_kernels

KernelFamily = Callable[[Fusion, Sizes], Iterable[Variant]]  # the likeliest first
Offers = dict[Fusion, Region]  # with the norm before it, if it has one, and then without
Way = Variant | Literal["cudnn", "backend"]

PORTABLE: tuple[KernelFamily, ...] = (sliding.variants, stem.variants, tiled.variants)
FOR_HOPPER: tuple[KernelFamily, ...] = (
    streamed.swapped_variants,
    resident.variants,
    streamed.variants,
    *PORTABLE,
)  # each more general than the last

_WIDENED = 2  # the backend sums in fp32 at half the rate, at best
_TOO_SLOW = 1.15  # times the best so far. If a family's likeliest takes that long, no later variant wins


def operations(node: ir.Node) -> int:
    """Returns a convolution's floating-point operations, or zero for a node that stays in the backend anyway."""
    if not (is_marked(node) and is_a(node, "Conv", "ConvTranspose")) or node.outputs[0].dtype not in HALVES:
        return 0
    (source, weight, *bias), result = node.inputs, node.outputs[0]
    has_constants = all(constant(value) is not None for value in filter(None, (weight, *bias)))
    if not (source and has_constants and suits_kernels(source) and suits_kernels(result)):
        return 0
    batch, _, *sizes = usual_shape(result if is_a(node, "Conv") else source)
    return 2 * batch * math.prod(sizes) * math.prod(shape_of(weight))


def floor_of(node: ir.Node, timer: LayerTimer) -> float:
    """Returns the least time of a convolution by itself."""
    return timer.floor(operations(node), elements(node.inputs[0]) + elements(node.outputs[0]))


def fastest_way(
    node: ir.Node,
    offers: Offers,
    families: tuple[KernelFamily, ...],
    timer: LayerTimer,
    negligible: Callable[[], float] = float,
) -> Way:
    """Returns the fastest variant or library. Libraries are timed only if they could win, and the backend last.

    The search ends once less than `negligible` seconds are left to gain.
    """
    timed, is_activated = example(node), activation_after(node.outputs[0])[1] != IDENTITY
    variant, ours = _fastest_kernel(timed, offers, families, timer, negligible) if offers else (None, math.inf)
    floor = floor_of(timed, timer)
    theirs = math.inf if is_near(ours, floor, negligible()) else cudnn.seconds(timed, is_activated, timer)
    if (least := min(ours, theirs)) == math.inf:
        return "backend"
    is_unlike_cudnn = timer.has_own_convolutions or (theirs == math.inf and node.attributes.get_int("group", 1) == 1)
    is_fixed = has_fixed_sizes(node.outputs[0])  # or the backend would compile it at each size
    may_win = is_unlike_cudnn and is_fixed and not is_near(least, _WIDENED * floor, negligible())
    if may_win and timer.backend(timed) + CUT <= least:
        return "backend"
    return variant if variant and ours <= theirs else "cudnn"


def _fastest_kernel(
    node: ir.Node,
    offers: Offers,
    families: tuple[KernelFamily, ...],
    timer: LayerTimer,
    negligible: Callable[[], float],
) -> tuple[Variant | None, float]:
    """Returns the fastest variant and its seconds, less the passes over memory that its fusion saves."""
    whole, shape = next(iter(offers)), usual_shape(node.inputs[0])
    sizes = whole.geometry.sizes(shape)
    source, result = whole.geometry.elements(sizes)

    def passes(*counts: int) -> float:
        return sum(timer.floor(0, count) + CUT for count in counts if count)

    times: dict[Variant, float] = {}
    ahead: list[Future[object]] = []  # which compile only once all searches have a thread
    for variant in _worth_trying(offers, sizes, families, times):
        left_out = passes(2 * source * (variant.fusion != whole))
        times[variant] = (
            timer.kernels((variant, shape), partial(alone, offers[variant.fusion], variant, shape)) + left_out
        )
        if is_near(times[variant], timer.floor(operations(node), whole.elements(sizes)), negligible()):
            break
        ahead = ahead or [timer.threads.submit(each.code()) for each in _likeliest(offers, sizes, families)]
    for job in ahead:
        job.cancel()
    reads = 2 * source * bool(whole.before or whole.second_inputs)
    saved = passes(reads, 2 * result * bool(whole.last), result * whole.gives_moments)
    return min(times, key=times.__getitem__, default=None), min(times.values(), default=math.inf) - saved


def _likeliest(offers: Offers, sizes: Sizes, families: tuple[KernelFamily, ...]) -> list[Variant]:
    """Returns the variants that a search will likely time after its first."""
    first, *others = filter(None, (list(family(fusion, sizes)) for family in families for fusion in offers))
    return [*first[1:], *(variants[0] for variants in others[:2])]


def _worth_trying(
    offers: Offers, sizes: Sizes, families: tuple[KernelFamily, ...], times: dict[Variant, float]
) -> Iterator[Variant]:
    """The caller enters each one's time. A family's best with the norm is its best without it too."""
    for family in families:
        to_beat = min(times.values(), default=math.inf)
        ran: list[Variant] = []
        for fusion in offers:
            variants = list(family(fusion, sizes))
            if ran and (best := replace(min(ran, key=times.__getitem__), fusion=fusion)) in variants:
                variants = [best]
            for variant in variants:
                yield variant
                if times[variant] < math.inf:
                    if not ran and times[variant] > _TOO_SLOW * to_beat:
                        return
                    ran.append(variant)
