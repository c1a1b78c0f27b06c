"""Exponentials and logarithms, in forms that neither overflow nor lose small values.

ONNX has nodes for some, but TensorRT computes LogSoftmax as log(softmax(x)), and ReduceLogSumExp as it is spelled.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from monai_trt.export.operators.opsets import Translations, aten, op

# Taylor series from the term in x, for the values near zero, where exp(x) - 1 and log(1 + x) keep no digits.
_EXPM1, _LOG1P = (1, 1 / 2, 1 / 6, 1 / 24), (1, -1 / 2, 1 / 3, -1 / 4)
_RADIUS = 1 / 32  # within it the series err by 2e-7, and beyond it the plain forms by 2e-6


def _near_zero(x: Any, series: Sequence[float], elsewhere: Any) -> Any:
    last, *others = (op.CastLike(term, x) for term in reversed(series))
    polynomial = reduce(lambda total, term: (total + term) * x, others, last * x)
    return op.Where(op.Abs(x) < op.CastLike(_RADIUS, x), polynomial, elsewhere)


def _log1p(x: Any) -> Any:
    return _near_zero(x, _LOG1P, op.Log(op.Sum(x, op.CastLike(1.0, x))))  # Sum stays in fp32, where Add may not


def _expm1(x: Any) -> Any:
    return _near_zero(x, _EXPM1, op.Exp(x) - op.CastLike(1, x))


def _log1p_exp(x: Any) -> Any:
    return op.Relu(x) + _log1p(op.Exp(-op.Abs(x)))


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = x * beta
    return op.Where(scaled > op.CastLike(threshold, x), x, _log1p_exp(scaled) / op.CastLike(beta, x))


def _log_sigmoid(x: Any) -> Any:
    return -_log1p_exp(-x)


def _mish(x: Any) -> Any:
    """tanh(log(1 + e)) is a ratio of polynomials in e, and rounds to 1 long before they overflow."""
    e, two = op.Exp(op.Min(x, op.CastLike(5.5 if x.dtype.itemsize == 2 else 20.0, x))), op.CastLike(2, x)
    numerator = e * (e + two)
    return x * (numerator / (numerator + two))


def _logaddexp(x: Any, y: Any) -> Any:
    gap = op.Where(op.Equal(x, y), op.CastLike(0.0, x), op.Abs(x - y))  # equal infinities have no difference
    return op.Max(x, y) + _log1p(op.Exp(-gap))


def _logaddexp2(x: Any, y: Any) -> Any:
    return _logaddexp(x * math.log(2), y * math.log(2)) / op.CastLike(math.log(2), x)


def _logsumexp(x: Any, dim: Sequence[int], keepdim: bool = False) -> Any:
    if not len(x.shape):
        return op.Identity(x)
    axes = list(dim) or list(range(len(x.shape)))
    largest = op.ReduceMax(x, axes)
    shift = op.Where(op.Abs(largest) < op.CastLike(math.inf, x), largest, op.CastLike(0.0, x))
    result = op.Log(op.ReduceSum(op.Exp(x - shift), axes)) + shift
    return result if keepdim else op.Squeeze(result, axes)


def _log_softmax(x: Any, dim: int, dtype: int | None = None) -> Any:
    if not len(x.shape):
        return x - x
    shifted = x - op.ReduceMax(x, [dim])
    result = shifted - op.Log(op.ReduceSum(op.Exp(shifted), [dim]))
    return result if dtype in (None, -1) else op.Cast(result, to=dtype)


def _logcumsumexp(x: Any, dim: int) -> Any:
    """A scan in doubling steps, since no one shift suits every prefix."""
    if not len(x.shape) or not isinstance(length := x.shape[dim], int):
        raise NotImplementedError("logcumsumexp needs an axis of fixed size")
    axes, nothing = [dim % len(x.shape)], op.CastLike(-math.inf, x)
    for step in (2**power for power in range((length - 1).bit_length())):
        x = _logaddexp(x, op.Pad(op.Slice(x, [0], [-step], axes), [step, 0], nothing, axes))
    return op.Identity(x)


TRANSLATIONS: Translations = {
    aten._log_softmax.default: lambda x, dim, half_to_float: _log_softmax(x, dim),
    aten.expm1.default: _expm1,
    aten.log1p.default: _log1p,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.log_softmax.int: _log_softmax,
    aten.logaddexp.default: _logaddexp,
    aten.logaddexp2.default: _logaddexp2,
    aten.logcumsumexp.default: _logcumsumexp,
    aten.logsumexp.default: _logsumexp,
    aten.mish.default: _mish,
    aten.softplus.default: _softplus,
    aten.special_expm1.default: _expm1,
    aten.special_log_softmax.default: _log_softmax,
}
