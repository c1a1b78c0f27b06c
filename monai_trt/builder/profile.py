"""Fits an automatic range to its export, so that a backend can build each corner of the profile."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from monai_trt.call.conditions import Conditions, Sizes
from monai_trt.call.corners import nearest, smallest
from monai_trt.errors import ExportError
from monai_trt.graph.sizes import size_of
from monai_trt.plan.export import Export

_MOST_ELEMENTS = 2**31 - 1  # of a tensor in classic TensorRT
_HALVINGS = 16


def fitted(export: Export, asked: dict[str, list[int]]) -> Conditions:
    """Returns the export's conditions as those of an automatic range. Raises ExportError if no asked axis can vary.

    No tensor of the graph is empty at the smallest corner, and none has 2**31 elements at the largest, unless it is so
    in the traced call.
    """
    conditions = export.conditions
    if conditions.profiles:
        low, own, high = conditions.corners()
        shapes_at = _inner_shapes(export.model.graph, own)
        low = smallest(
            conditions, own, low, lambda sizes: all(size > 0 for shape in shapes_at(sizes) for size in shape)
        )
        high = nearest(conditions, own, _within_limit(own, high, shapes_at))
        corners = [conditions.shapes_of(sizes) for sizes in (low, own, high)]
        profile = {name: tuple(shapes[name] for shapes in corners) for name in conditions.profiles[0]}
        varies = (
            most and profile[name][0][axis] < profile[name][2][axis]
            for name in asked
            for axis, most in enumerate(asked[name])
        )
        if any(varies):
            return replace(conditions, profiles=(profile,), asked=asked, is_automatic=True)
    raise ExportError("forward() fixes the sizes that have changed.")


def _within_limit(own: Sizes, high: Sizes, shapes_at: Callable[[Sizes], list[tuple[int, ...]]]) -> Sizes:
    """Returns `high`, moved towards `own` until each tensor is small enough."""

    def at(share: float) -> Sizes:
        return {symbol: size + int(share * (high[symbol] - size)) for symbol, size in own.items()}

    def elements(share: float) -> int:
        return max(map(math.prod, shapes_at(at(share))), default=0)

    limit = _MOST_ELEMENTS if elements(0) <= _MOST_ELEMENTS else 2 * elements(0)
    if elements(1) <= limit:
        return high
    share = 0.0
    for step in (0.5**power for power in range(1, _HALVINGS)):
        share += step * (elements(share + step) <= limit)
    return at(share)


def _inner_shapes(graph: ir.Graph, own: Sizes) -> Callable[[Sizes], list[tuple[int, ...]]]:
    """Returns a function that gives the distinct shapes that follow from the inputs', and are not empty at `own`."""
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    formulas = []
    for shape in {tuple(map(str, value.shape)) for value in values if value.shape and value.shape.is_dynamic()}:
        with suppress(ValueError):
            if min(size_of(axis, own) for axis in shape) > 0:
                formulas.append(shape)

    def shapes_at(sizes: Sizes) -> list[tuple[int, ...]]:
        try:
            return [tuple(size_of(axis, sizes) for axis in shape) for shape in formulas]
        except ValueError:
            return [(0,)]

    return shapes_at
