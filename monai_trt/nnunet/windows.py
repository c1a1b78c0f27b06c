"""nnU-Net's sliding windows, swept along one axis, so that only a slab as thick as a window holds all classes.

The sums are rounded as nnU-Net rounds them, in half precision and in its order. Exact sums change about one label
in a thousand where classes are nearly tied.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce

import torch
import torch.nn.functional as F
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

from monai_trt.nnunet.ensemble import FoldEnsemble
from monai_trt.nnunet.resampling import SLAB_VALUES
from monai_trt.runs.errors import JobError

_MOST_SUMS = 2**31  # values, beyond which the folds share their sums and the sweep takes the thinnest way


class Sweep:
    """Iterating gives the mean logits of `image`, in consecutive slabs along `axis`."""

    def __init__(self, ensemble: FoldEnsemble, image: torch.Tensor, step: float) -> None:
        self._ensemble, size = ensemble, image.shape[1:]
        self._window = window = ensemble.window(size[0])
        is_flat = len(ensemble.patch) == 2
        lack = [max(side - length, 0) for side, length in zip(window, size, strict=True)]
        before = [count // 2 for count in lack]
        if is_flat:  # the last stack is filled with copies, whose logits are dropped
            lack[0] = before[0] = 0
            image = torch.cat([image, image[:, -1:].expand(-1, -size[0] % window[0], -1, -1)], 1)
        self._image = F.pad(image, [part for a in (2, 1, 0) for part in (before[a], lack[a] - before[a])])
        self._inside = [slice(start, start + length) for start, length in zip(before, size, strict=True)]

        padded = self._image.shape[1:]
        self._starts = compute_steps_for_sliding_window(padded[is_flat:], ensemble.patch, step)
        if is_flat:
            self._starts.insert(0, list(range(0, padded[0], window[0])))
        sums = [ensemble.classes * math.prod(padded) // padded[axis] * window[axis] for axis in range(3)]
        has_room = len(ensemble.networks) * sums[0] <= _MOST_SUMS
        self.axis = 0 if has_room else sums.index(min(sums))
        self._groups = [[network] for network in ensemble.networks] if has_room else [list(ensemble.networks)]

    def __iter__(self) -> Iterator[torch.Tensor]:
        weight = gaussian(self._ensemble.patch, self._image.device).expand(self._window)
        shape = (len(self._groups), self._ensemble.classes, *self._image.shape[1:])
        blend = _Blend(shape, self.axis, weight, self._inside)
        constant: tuple[list[float] | None, list[torch.Tensor]] = None, []
        for corner, values in self._windows():
            yield from blend.finish(corner[self.axis])
            box = [slice(start, start + side) for start, side in zip(corner, self._window, strict=True)]
            answers = self._ensemble.each_logits(self._image[:, *box], self._groups)
            if values is not None and values != constant[0]:
                constant = values, list(answers)
            blend.add(box, answers if values is None else iter(constant[1]))
        yield from blend.finish(shape[self.axis + 2])
        if not blend.is_finite:
            raise JobError("the network's logits are not finite. Check that it is a scan like those it was trained on")

    def _windows(self) -> list[tuple[tuple[int, ...], list[float] | None]]:
        """Each window's corner, and each channel's value if it is constant there, as in the air around a body."""
        low = high = self._image
        for dim, (starts, side) in enumerate(zip(self._starts, self._window, strict=True), 1):
            low = torch.stack([low.narrow(dim, start, side).amin(dim) for start in starts], dim)
            high = torch.stack([high.narrow(dim, start, side).amax(dim) for start in starts], dim)
        lows, highs = torch.stack([low, high]).flatten(2).transpose(1, 2).tolist()
        values = [least if least == most else None for least, most in zip(lows, highs, strict=True)]
        windows = zip(itertools.product(*self._starts), values, strict=True)
        return sorted(windows, key=lambda window: window[0][self.axis])


@lru_cache(maxsize=4)
def gaussian(patch: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """The weights of a patch's voxels, none of which is zero."""
    offsets = [(torch.arange(side, dtype=torch.float64) - side // 2) / (side / 8) for side in patch]
    bells = [torch.exp(-offset.square() / 2) for offset in offsets]
    weights = (10 * reduce(lambda product, bell: product[..., None] * bell, bells)).half()
    return weights.clamp(min=weights[weights > 0].min()).to(device)


class _Blend:
    """The weighted sums of each group of folds, for the planes from `_start` that a window can reach."""

    def __init__(self, shape: Sequence[int], axis: int, weight: torch.Tensor, inside: list[slice]) -> None:
        self._axis, self._weight, self._inside = axis, weight, inside
        self._start, self._depth, self._dim = 0, weight.shape[axis], axis - 3
        slab = list(shape)
        slab[self._dim] = self._depth
        self._sums, self._weights = weight.new_zeros(slab), weight.new_zeros(slab[2:])
        self.is_finite = weight.new_ones((), dtype=torch.bool)

    def add(self, box: list[slice], answers: Iterator[torch.Tensor]) -> None:
        """Adds the logits of each group for a window that begins at the first plane that is not finished."""
        box = self._with_planes(box, slice(None))
        for sums in self._sums:
            sums[:, *box].addcmul_(next(answers), self._weight)
        self._weights[*box].add_(self._weight)

    def finish(self, stop: int) -> Iterator[torch.Tensor]:
        """Gives the mean logits of the planes before `stop`, without the padding, and makes room for as many."""
        count, inside = stop - self._start, self._inside[self._axis]
        if not count:
            return
        step = max(SLAB_VALUES * self._depth // self._sums[0].numel(), 1)
        end = min(inside.stop, stop) - self._start
        for first in range(max(inside.start - self._start, 0), end, step):
            box = self._with_planes(self._inside, slice(first, min(first + step, end)))
            logits = reduce(torch.Tensor.add_, (sums[:, *box] / self._weights[*box] for sums in self._sums))
            self.is_finite &= torch.stack(logits.aminmax()).isfinite().all()
            yield logits.div_(len(self._sums))
        kept = self._depth - count
        for values in (self._sums, self._weights):
            for first in range(0, kept, count):  # in pieces that do not overlap their source
                length = min(count, kept - first)
                values.narrow(self._dim, first, length).copy_(values.narrow(self._dim, first + count, length))
            values.narrow(self._dim, kept, count).zero_()
        self._start = stop

    def _with_planes(self, box: list[slice], planes: slice) -> list[slice]:
        return [planes if axis == self._axis else part for axis, part in enumerate(box)]
