"""The scales of a call's values, and the range of them at which an engine was verified.

Each measure grows as an input gets harder on an engine, so a range is one limit for each:

- `peak`: the largest magnitude, which may overflow.
- `1/spread`: of the faintest image, whose values may drown in rounding. Its spread is its maximum less its minimum.
- `offset`: the largest ratio of an image's magnitude to its spread.
- `1/level`: of the smallest image or number that is constant, and not zero.
- `zeros`, `nan` and `infinity`: 1 if there is an image of zeros alone, or such a value.
- `size0`, `size1` and so on: the length of that axis. An engine may be wrong only at larger sizes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from monai_trt.call.download import queue_download

Scales = dict[str, float]  # by "input.measure"

_MOST_CHANNELS = 8  # that are images of their own, as the sequences of an MR study are; more are features
_NARROW, _WIDE, _LEVELS = 1.25, 8.0, 32.0  # the factors by which a check vouches for inputs beyond its own
_MOST_MISSES = 16
_MOST_FEATURES, _PLANE_STEP = 2**26, 15  # beyond so many values, one plane in 15 tells their scale
_SIZE = "size"
_WITHOUT_KERNELS = (torch.uint16, torch.uint32, torch.uint64)


def measure(inputs: Mapping[str, Any]) -> Scales:
    """Waits for the current stream."""
    return queue_measure(inputs)()


def queue_measure(inputs: Mapping[str, Any]) -> Callable[[], Scales]:
    """Reads on the current stream. The result does not wait for the work that is queued later."""
    queued = {name: _queue_extremes(leaf) for name, leaf in inputs.items() if type(leaf) is float or leaf.numel()}
    return lambda: _scales(inputs, {name: extremes() for name, extremes in queued.items()})


def _scales(inputs: Mapping[str, Any], extremes: Mapping[str, list[list[float]]]) -> Scales:
    scales: Scales = {}
    for name, (lows, highs) in extremes.items():
        if not math.isfinite(sum(lows) + sum(highs)):
            tensor = torch.as_tensor(inputs[name])
            found = {"nan": tensor.isnan().any(), "infinity": tensor.isinf().any()}
            scales |= {f"{name}.{kind}": 1.0 for kind, is_there in found.items() if is_there}
            lows, highs = _queue_extremes(tensor.nan_to_num(0, 0, 0))()
        images = [(max(-low, high), high - low) for low, high in zip(lows, highs, strict=True)]
        measures = {
            "peak": [peak for peak, _ in images if peak],
            "1/spread": [1 / spread for _, spread in images if spread],
            "offset": [max(peak / spread, 1.0) for peak, spread in images if spread],
            "1/level": [1 / peak for peak, spread in images if peak and not spread],
            "zeros": [1.0 for peak, _ in images if not peak],
        }
        scales |= {f"{name}.{kind}": max(values) for kind, values in measures.items() if values}
        scales |= {f"{name}.{_SIZE}{axis}": size for axis, size in enumerate(getattr(inputs[name], "shape", ()))}
    return scales


def _queue_extremes(leaf: Any) -> Callable[[], list[list[float]]]:
    """The minima and the maxima of an input's images."""
    if type(leaf) is float:
        return lambda: [[leaf], [leaf]]
    tensor = leaf.detach().float() if leaf.dtype in _WITHOUT_KERNELS else leaf.detach()
    first = 0 if tensor.ndim < 3 else 2 if tensor.ndim > 3 and tensor.shape[1] <= _MOST_CHANNELS else 1
    is_activation = first == 1 and tensor.ndim > 3 and tensor.dtype in (torch.float16, torch.bfloat16)
    lows = highs = tensor
    with torch.autocast(tensor.device.type, enabled=False):
        if is_activation and tensor.shape[1:].numel() > _MOST_FEATURES:  # as one network hands it to the next
            # One pass over the sample gives both extremes.
            lows, highs = tensor[:, :, ::_PLANE_STEP].flatten(3).aminmax(dim=3)
        axes = list(range(first, lows.ndim))
        extremes = queue_download(torch.stack([lows.amin(axes), highs.amax(axes)]).view(2, -1))
    return lambda: extremes().tolist()


@dataclass(frozen=True)
class ScaleRange:
    limits: Scales = field(default_factory=dict)
    misses: tuple[Scales, ...] = ()  # the engine missed PyTorch on a call that reached all the bounds of one

    def beyond(self, scales: Scales) -> Scales:
        return {key: value for key, value in scales.items() if value > self.limits.get(key, 0.0)}

    def has_missed(self, scales: Scales) -> bool:
        return bool(self.beyond(scales)) and any(reaches(scales, bounds) for bounds in self.misses)

    def after_pass(self, scales: Scales, slack: float = math.inf, headroom: float = math.inf) -> "ScaleRange":
        """`slack` is the tolerance over the error, and `headroom` the factor by which activations may yet grow."""
        margins = {"peak": headroom / 2, "1/spread": slack, "offset": slack}
        limits = dict(self.limits)
        for key, value in scales.items():
            margin = min(max(margins[kind], _NARROW), _WIDE) if (kind := kind_of(key)) in margins else _LEVELS
            limits[key] = max(limits.get(key, 0.0), value if is_size(key) else value * margin)
        return ScaleRange(limits, self.misses)

    def after_miss(self, scales: Scales) -> "ScaleRange":
        """A miss within the limits is an overflow, so the peaks are at fault."""
        causes = self.beyond(scales) or {key: value for key, value in scales.items() if kind_of(key) == "peak"}
        bounds = bounds_of(causes)
        limits = {key: min(limit, bounds.get(key, limit)) for key, limit in self.limits.items()}
        return ScaleRange(limits, (*self.misses, bounds)[-_MOST_MISSES:])


def bounds_of(causes: Scales) -> Scales:
    """From which on a call is taken to miss as well."""
    return {key: value / 2 for key, value in causes.items()}


def reaches(scales: Scales, bounds: Scales) -> bool:
    return all(scales.get(key, 0.0) >= bound for key, bound in bounds.items())


def kind_of(key: str) -> str:
    return key.rpartition(".")[2]


def is_size(key: str) -> bool:
    return kind_of(key).startswith(_SIZE)


def described(scales: Scales) -> str:
    """As the end of a sentence about a call."""
    key, value = next(iter(scales.items()))
    name, _, kind = key.rpartition(".")
    if is_size(key):
        return f"input {name!r} has size {value:g} on axis {kind.removeprefix(_SIZE)}"
    phrases = {
        "peak": f"reaches {value:.3g}",
        "1/spread": f"varies by only {1 / value:.3g}",
        "offset": f"lies {value:.3g} times as far from zero as it varies",
        "1/level": f"is constant at {1 / value:.3g}",
        "zeros": "is all zero",
    }
    return f"input {name!r} {phrases.get(kind, f'holds {kind}')}"
