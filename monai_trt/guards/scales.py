"""Measures the scales of a call's inputs, from all their values. call/scales.py says what each measure means."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from monai_trt.call.scales import SIZE, Scales
from monai_trt.guards.extremes import Images, Pairs, queue_extremes

_MOST_CHANNELS = 8  # that are images of their own, as the sequences of an MR study are; more are features


def measure(inputs: Mapping[str, Any]) -> Scales:
    """Returns the scales of the named inputs. It waits for the current stream."""
    return queue_measure(inputs)()


def queue_measure(inputs: Mapping[str, Any]) -> Callable[[], Scales]:
    """Queues `measure` on the current stream. The returned function does not wait for work that is queued later."""
    numbers = {name: [[leaf, leaf]] for name, leaf in inputs.items() if type(leaf) is float}
    tensors = {name: _images(leaf) for name, leaf in inputs.items() if name not in numbers and leaf.numel()}
    queued = queue_extremes(list(tensors.values()))
    return lambda: _scales(inputs, numbers | dict(zip(tensors, queued(), strict=True)))


def _scales(inputs: Mapping[str, Any], extremes: Mapping[str, Pairs]) -> Scales:
    scales: Scales = {}
    for name, pairs in extremes.items():
        if not math.isfinite(sum(map(sum, pairs))):
            tensor = torch.as_tensor(inputs[name])
            found = {"nan": tensor.isnan().any(), "infinity": tensor.isinf().any()}
            scales |= {f"{name}.{kind}": 1.0 for kind, is_there in found.items() if is_there}
            (pairs,) = queue_extremes([_images(tensor.nan_to_num(0, 0, 0))])()
        images = [(max(-low, high), high - low) for low, high in pairs]
        measures = {
            "peak": [peak for peak, _ in images if peak],
            "1/spread": [1 / spread for _, spread in images if spread],
            "offset": [max(peak / spread, 1.0) for peak, spread in images if spread],
            "1/level": [1 / peak for peak, spread in images if peak and not spread],
            "zeros": [1.0 for peak, _ in images if not peak],
        }
        scales |= {f"{name}.{kind}": max(values) for kind, values in measures.items() if values}
        scales |= {f"{name}.{SIZE}{axis}": size for axis, size in enumerate(getattr(inputs[name], "shape", ()))}
    return scales


def _images(tensor: torch.Tensor) -> Images:
    return Images(tensor, 0 if tensor.ndim < 3 else 2 if tensor.ndim > 3 and tensor.shape[1] <= _MOST_CHANNELS else 1)
