"""Resizing by a factor. PyTorch holds it in 64 bits and ONNX in 32, so they may differ in a size or a neighbour."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from monai_trt.export.operators.opsets import Translations, aten, op
from monai_trt.export.operators.sizes import FINEST_FRACTION


def _nearest(x: Any, sizes: Any = None, factors: Sequence[float] | None = None) -> Any:
    settings = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if factors is None:
        return _resized_to(x, sizes, **settings)
    if all(map(_divides_alike, factors)):
        return _resized_by(x, factors, **settings)
    for axis, (factor, size) in enumerate(zip(factors, _scaled_sizes(x, factors), strict=True), 2):
        places = op.Cast(op.Range(0, op.Squeeze(size), 1), to=ir.DataType.FLOAT) * (1 / factor)
        x = op.Gather(x, op.Min(op.Cast(places, to=ir.DataType.INT64), _size(x, axis) - 1), axis=axis)
    return x


def _smooth(**kernel: Any) -> Callable[..., Any]:
    def translation(x: Any, sizes: Any, align_corners: bool, factors: Sequence[float] | None) -> Any:
        settings = kernel | {"coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"}
        if factors is None:
            return _resized_to(x, sizes, **settings)
        if not any(factor % (1 if align_corners else FINEST_FRACTION) for factor in factors):
            return _resized_by(x, factors, **settings)
        sizes = op.Concat(*_scaled_sizes(x, factors), axis=0)
        if align_corners:
            return _resized_to(x, sizes, **settings)
        ample = [factor if factor == 1 else factor * (1 + 2**-23) for factor in factors]  # so that none is rounded down
        return op.Slice(_resized_by(x, ample, **settings), [0] * len(factors), sizes, list(range(2, len(x.shape))))

    return translation


def _antialiased(**kernel: Any) -> Callable[..., Any]:
    """The usual translation ignores the factors, which matter where they give no whole size."""
    smooth = _smooth(antialias=1, exclude_outside=1, **kernel)

    def translation(x: Any, sizes: Any, align_corners: bool, scales_h: Any = None, scales_w: Any = None) -> Any:
        return smooth(x, sizes, align_corners, [scales_h, scales_w] if scales_h and scales_w else None)

    return translation


def _divides_alike(factor: float) -> bool:
    """ONNX divides an index by the factor. PyTorch multiplies by the reciprocal, and 41 * (1 / 41) is below 1."""
    is_power_of_two = math.frexp(factor)[0] == 0.5
    return is_power_of_two or (factor % 1 == 0 and float(np.float32(1 / factor)) >= 1 / factor)


def _resized_to(x: Any, sizes: Any, **settings: Any) -> Any:
    return op.Resize(
        x, None, None, op.Concat(op.Shape(x, end=2), op.Cast(sizes, to=ir.DataType.INT64), axis=0), **settings
    )


def _resized_by(x: Any, factors: Sequence[float], **settings: Any) -> Any:
    return op.Resize(x, None, op.Constant(value_floats=[1.0, 1.0, *factors]), **settings)


def _size(x: Any, axis: int) -> Any:
    return op.Shape(x, start=axis, end=axis + 1)


def _scaled_sizes(x: Any, factors: Sequence[float]) -> list[Any]:
    return [_scaled_size(x, axis, factor) for axis, factor in enumerate(factors, 2)]


def _scaled_size(x: Any, axis: int, factor: float) -> Any:
    if isinstance(size := x.shape[axis], int):
        return op.Constant(value_ints=[int(size * factor)])
    numerator, denominator = float(factor).as_integer_ratio()  # small, or the export would have been refused
    return _size(x, axis) * numerator / denominator


TRANSLATIONS: Translations = {
    aten._upsample_bicubic2d_aa.default: _antialiased(mode="cubic", cubic_coeff_a=-0.5),
    aten._upsample_bilinear2d_aa.default: _antialiased(mode="linear"),
    aten.upsample_bicubic2d.vec: _smooth(mode="cubic"),
    aten.upsample_bilinear2d.vec: _smooth(mode="linear"),
    aten.upsample_linear1d.vec: _smooth(mode="linear"),
    aten.upsample_trilinear3d.vec: _smooth(mode="linear"),
    aten.upsample_nearest1d.vec: _nearest,
    aten.upsample_nearest2d.vec: _nearest,
    aten.upsample_nearest3d.vec: _nearest,
}
