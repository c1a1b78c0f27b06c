"""Notices non-finite outputs of reduced-precision engines without leaving the GPU idle."""

import math
from collections.abc import Callable

import torch

from monai_trt.guards.extremes import Images, Pairs, queue_extremes
from monai_trt.plan.manifest import Manifest
from monai_trt.runtime.overlap import is_capturing

_SAFE_HEADROOM = 128  # peaks may grow 8 times unchecked, and a brighter window raises activations beyond that
_MOST_WATCHED = 2**25  # values of a call


def needs_a_second_look(manifest: Manifest, outputs: list[torch.Tensor]) -> bool:
    """Whether the outputs are non-finite. It only looks if labels would hide that, or an overflow is near."""
    is_near = manifest.headroom is not None and manifest.headroom < _SAFE_HEADROOM
    if manifest.gives_non_finite or not (is_near or manifest.decisions):
        return False
    return not any(is_capturing(output.device) for output in outputs) and not are_finite(outputs)


def are_finite(outputs: list[torch.Tensor]) -> bool:
    """Whether no output holds NaN or plus infinity. A network may mask classes out with minus infinity."""
    maxima = [output.amax() for output in outputs if output.is_floating_point() and output.numel()]
    return all(float(maximum) < torch.inf for maximum in maxima)


def overflow_warning(precision: str | None) -> str:
    """Returns the warning about non-finite outputs in this precision."""
    return (
        "An engine returned non-finite values (NaN or infinity). Unless PyTorch does too for that input, "
        f"it overflowed {precision}: set precision='tf32' or 'fp32'."
    )


def _first_channels(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """An overflow before the last layer spoils every channel of a voxel, so a few channels of large images tell."""
    share = _MOST_WATCHED / max(sum(map(torch.numel, outputs)), 1)
    return [output[:, : math.ceil(share * output.shape[1])] if output.ndim > 3 else output for output in outputs]


class OverflowWatch:
    """Reads each call's flag during the next call, after that call's own work is queued behind it."""

    def __init__(self) -> None:
        self._pending: Callable[[], list[Pairs]] | None = None

    def submit(self, outputs: list[torch.Tensor]) -> bool:
        """Flags these outputs on their device, and tells whether the last ones were non-finite."""
        floats = [output for output in outputs if output.is_floating_point() and output.numel()]
        if not floats or is_capturing(floats[0].device):
            return False
        images = [Images(output, int(output.ndim > 3)) for output in _first_channels(floats)]
        queued, overflowed = queue_extremes(images), self.collect()
        self._pending = queued
        return overflowed

    def collect(self) -> bool:
        """Waits for the last flag, and returns whether those outputs were non-finite."""
        extremes, self._pending = self._pending, None
        return extremes is not None and not all(
            math.isfinite(x) for pairs in extremes() for pair in pairs for x in pair
        )
