"""The scales of a call's values, and the range of them at which an engine was verified.

Each measure grows as an input gets harder on an engine, so a range is one limit for each:

- `peak`: the largest magnitude, which may overflow.
- `1/spread`: of the faintest image, whose values may drown in rounding. Its spread is its maximum less its minimum.
- `offset`: the largest ratio of an image's magnitude to its spread.
- `1/level`: of the smallest image or number that is constant, and not zero.
- `zeros`, `nan` and `infinity`: 1 if there is an image of zeros alone, or such a value.
- `size0`, `size1` and so on: the length of that axis. An engine may be wrong only at larger sizes.

An axis of an automatic range, of which the user may know nothing, has three more:

- `size0/small`: the inverse of its length. Layers act differently where an image shrinks to a voxel or to a kernel.
- `size0/odd` and `size0/even`: 1 if its length is such.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

Scales = dict[str, float]  # by "input.measure"

_NARROW, _WIDE, _LEVELS = 1.25, 8.0, 32.0  # the factors by which a check vouches for inputs beyond its own
_MOST_MISSES = 16
SIZE = "size"


@dataclass(frozen=True)
class ScaleRange:
    """The scales at which an engine is verified, and those at which it has missed."""

    limits: Scales = field(default_factory=dict)
    misses: tuple[Scales, ...] = ()  # the engine missed PyTorch on a call that reached all the bounds of one
    varying: tuple[str, ...] = ()  # the sizes that an automatic range lets vary, such as "x.size2"

    def _whole(self, scales: Scales) -> Scales:
        """Returns the scales with the further measures of the varying sizes."""
        whole = dict(scales) if self.varying else scales
        for key in filter(scales.__contains__, self.varying):
            whole[f"{key}/small"], whole[f"{key}/odd" if scales[key] % 2 else f"{key}/even"] = 1 / scales[key], 1.0
        return whole

    def beyond(self, scales: Scales) -> Scales:
        """Returns those of the scales that exceed the limits."""
        return {key: value for key, value in self._whole(scales).items() if value > self.limits.get(key, 0.0)}

    def has_missed(self, scales: Scales) -> bool:
        """Whether the scales exceed the limits, and reach those of an earlier miss."""
        return bool(self.beyond(scales)) and any(reaches(self._whole(scales), bounds) for bounds in self.misses)

    def after_pass(self, scales: Scales, slack: float = math.inf, headroom: float = math.inf) -> "ScaleRange":
        """Returns the range widened to these scales, with a margin.

        `slack` is the tolerance over the error, and `headroom` the factor by which activations may yet grow.
        """
        margins = {"peak": headroom / 2, "1/spread": slack, "offset": slack}
        limits = dict(self.limits)
        for key, value in self._whole(scales).items():
            kind = kind_of(key)
            margin = min(max(margins[kind], _NARROW), _WIDE) if kind in margins else _LEVELS
            limits[key] = max(limits.get(key, 0.0), value if is_size(key) else value * margin)
        return replace(self, limits=limits)

    def after_miss(self, scales: Scales) -> "ScaleRange":
        """Returns the range with a miss at these scales. One within the limits is an overflow of the peaks."""
        causes = self.beyond(scales) or {key: value for key, value in scales.items() if kind_of(key) == "peak"}
        bounds = bounds_of(causes)
        limits = {key: min(limit, bounds.get(key, limit)) for key, limit in self.limits.items()}
        return replace(self, limits=limits, misses=(*self.misses, bounds)[-_MOST_MISSES:])


def bounds_of(causes: Scales) -> Scales:
    """Returns the scales from which on a call is taken to miss as well."""
    return {key: value / 2 for key, value in causes.items()}


def reaches(scales: Scales, bounds: Scales) -> bool:
    """Whether the scales reach all of the bounds."""
    return all(scales.get(key, 0.0) >= bound for key, bound in bounds.items())


def kind_of(key: str) -> str:
    """Returns the measure in a key, such as "peak"."""
    return key.rpartition(".")[2]


def is_size(key: str) -> bool:
    """Whether a key measures the length of an axis."""
    return kind_of(key).startswith(SIZE)


def size_keys(shapes: Mapping[str, Sequence[int | str]]) -> dict[str, Any]:
    """Returns the size of each axis of the named shapes, under its measure's key."""
    return {f"{name}.{SIZE}{axis}": size for name, shape in shapes.items() for axis, size in enumerate(shape)}


def described(scales: Scales) -> str:
    """Describes the first of the scales, as the end of a sentence about a call."""
    key, value = next(iter(scales.items()))
    name, _, kind = key.rpartition(".")
    if is_size(key):
        axis, _, measure = kind.removeprefix(SIZE).partition("/")
        size = {"": f"size {value:g}", "small": f"only size {1 / value:g}"}.get(measure, f"an {measure} size")
        return f"input {name!r} has {size} on axis {axis}"
    phrases = {
        "peak": f"reaches {value:.3g}",
        "1/spread": f"varies by only {1 / value:.3g}",
        "offset": f"lies {value:.3g} times as far from zero as it varies",
        "1/level": f"is constant at {1 / value:.3g}",
        "zeros": "is all zero",
    }
    return f"input {name!r} {phrases.get(kind, f'holds {kind}')}"
