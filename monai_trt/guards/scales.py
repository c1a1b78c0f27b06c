"""Measures the scales of a call's inputs, from all their values. call/scales.py says what each measure means."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from monai_trt.call.download import queue_download
from monai_trt.call.scales import SIZE, Scales
from monai_trt.guards import reductions

_MOST_CHANNELS = 8  # that are images of their own, as the sequences of an MR study are; more are features
_WITHOUT_KERNELS = (torch.uint16, torch.uint32, torch.uint64)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_UNIT, _UNITS_PER_THREAD, _MOST_BLOCKS = 16, 8, 4096
_COMPLEMENTED = np.array([[-1], [0]], np.int32)  # the kernel gives the complement of each least key

Extremes = Callable[[], list[list[float]]]  # waits for the minima and the maxima of an input's images


def measure(inputs: Mapping[str, Any]) -> Scales:
    """Returns the scales of the named inputs. It waits for the current stream."""
    return queue_measure(inputs)()


def queue_measure(inputs: Mapping[str, Any]) -> Callable[[], Scales]:
    """Queues `measure` on the current stream. The returned function does not wait for work that is queued later."""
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
        scales |= {f"{name}.{SIZE}{axis}": size for axis, size in enumerate(getattr(inputs[name], "shape", ()))}
    return scales


def _queue_extremes(leaf: Any) -> Extremes:
    if type(leaf) is float:
        return lambda: [[leaf], [leaf]]
    if leaf.numel() == 1:  # such as a timestep, which is not worth three kernels
        value = queue_download(leaf.detach())
        return lambda: [[value().item()]] * 2
    first = 0 if leaf.ndim < 3 else 2 if leaf.ndim > 3 and leaf.shape[1] <= _MOST_CHANNELS else 1
    images = math.prod(leaf.shape[:first])
    if (launch := reductions.launcher(leaf.device)) and suits_kernel(leaf, first):
        return queue_kernel(launch, leaf, images)
    tensor = leaf.detach().float() if leaf.dtype in _WITHOUT_KERNELS else leaf.detach()
    axes = list(range(first, tensor.ndim))
    with torch.autocast(tensor.device.type, enabled=False):
        extremes = queue_download(torch.stack([tensor.amin(axes), tensor.amax(axes)]).reshape(2, images))
    return lambda: extremes().tolist()


def suits_kernel(tensor: torch.Tensor, first: int) -> bool:
    """Whether a tensor's images, which the axes before `first` count, are aligned blocks of floats in a row."""
    images = math.prod(tensor.shape[:first])
    is_packed = tensor.is_contiguous() or (
        tensor.ndim > 3 and (first == 1 or tensor.shape[1] == 1) and tensor.movedim(1, -1).is_contiguous()
    )
    is_aligned = tensor.data_ptr() % _UNIT == tensor.nbytes // images % _UNIT == 0
    return tensor.dtype in _FLOATS and is_packed and is_aligned and images <= _MOST_BLOCKS and not tensor.is_neg()


def queue_kernel(launch: reductions.Launcher, tensor: torch.Tensor, images: int) -> Extremes:
    """Queues one pass that finds the minimum and the maximum of each image."""
    units, dtype = tensor.nbytes // images // _UNIT, tensor.dtype
    blocks = min(-(-units // (reductions.THREADS * _UNITS_PER_THREAD)), _MOST_BLOCKS // images)
    keys = launch("extremes", (blocks, images), 8 * images, (tensor.data_ptr(), units, int(dtype.itemsize == 2)))

    def extremes() -> list[list[float]]:
        found = np.frombuffer(keys(), np.int32).reshape(2, images) ^ _COMPLEMENTED
        bits = np.where(found < 0, found & 0x7FFFFFFF, ~found)
        if dtype == torch.float16:
            return (bits >> 16).astype(np.int16).view(np.float16).tolist()
        return (bits & -0x10000 if dtype == torch.bfloat16 else bits).view(np.float32).tolist()

    return extremes
