"""The minimum and the maximum of each image of some tensors. On a GPU, one kernel reads all that hold floats."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch

from monai_trt.call.download import queue_download
from monai_trt.guards import reductions

_WITHOUT_KERNELS = (torch.uint16, torch.uint32, torch.uint64)
_KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # as in reductions.cu
_BLOCK_BYTES, _MOST_BLOCKS = 128 * reductions.THREADS, 4096  # of one tensor
_COMPLEMENTED = np.array([-1, 0], np.int32)  # the kernel gives the complement of each least key

Pairs = list[list[float]]  # a minimum and a maximum for each image. One or both are NaN if any value is


@dataclass
class Images:
    """A tensor with values, whose axes before `first` count its images."""

    tensor: torch.Tensor
    first: int

    @cached_property
    def number(self) -> int:
        """How many images it has."""
        return math.prod(self.tensor.shape[: self.first])

    @cached_property
    def step(self) -> int | None:
        """The values from one image to the next, or None unless each is a block of floats that the kernel can read."""
        tensor, number = self.tensor, self.number
        if tensor.dtype not in _KINDS or number > _MOST_BLOCKS or tensor.is_neg():
            return None
        if tensor.is_contiguous():
            return tensor.numel() // number
        is_by_sample = self.first > 0 and number == len(tensor) and tensor.ndim > 3
        is_packed = is_by_sample and (tensor[0].is_contiguous() or tensor[0].movedim(0, -1).is_contiguous())
        return tensor.stride(0) if is_packed else None


def queue_extremes(tensors: Sequence[Images]) -> Callable[[], list[Pairs]]:
    """Queues the work on the current stream. The returned function waits for it, and holds no tensor meanwhile."""
    batches: dict[reductions.Launcher, list[int]] = defaultdict(list)
    queued: list[tuple[list[int], Callable[[], list[Pairs]]]] = []
    for index, images in enumerate(tensors):
        if (launch := reductions.launcher(images.tensor.device)) and images.step is not None:
            batches[launch].append(index)
        else:
            queued.append(([index], _queue_in_torch(images)))
    for launch, indices in batches.items():
        for start in range(0, len(indices), reductions.TENSORS):
            batch = indices[start : start + reductions.TENSORS]
            queued.append((batch, queue_kernel(launch, [tensors[index] for index in batch])))

    def extremes() -> list[Pairs]:
        found = {index: pairs for indices, wait in queued for index, pairs in zip(indices, wait(), strict=True)}
        return [found[index] for index in range(len(found))]

    return extremes


def _queue_in_torch(images: Images) -> Callable[[], list[Pairs]]:
    tensor = images.tensor.detach()
    if tensor.numel() == 1:  # such as a class label, which is not worth three kernels
        value = queue_download(tensor)
        return lambda: [[[value().item()] * 2]]
    tensor, axes = tensor.float() if tensor.dtype in _WITHOUT_KERNELS else tensor, [*range(images.first, tensor.ndim)]
    with torch.autocast(tensor.device.type, enabled=False):
        pairs = queue_download(torch.stack([tensor.amin(axes), tensor.amax(axes)], -1).reshape(-1, 2))
    return lambda: [pairs().tolist()]


def queue_kernel(launch: reductions.Launcher, tensors: Sequence[Images]) -> Callable[[], list[Pairs]]:
    """Queues one launch for tensors that each have a `step`."""
    counts = [images.number for images in tensors]
    starts, table, end = [0, *accumulate(counts)], list[int](), 0
    for images, count, start in zip(tensors, counts, starts, strict=False):
        tensor = images.tensor
        blocks = min(-(-tensor.nbytes // count // _BLOCK_BYTES), _MOST_BLOCKS // count)
        end += blocks * count
        table += (
            tensor.data_ptr(),
            tensor.numel() // count,
            images.step or 0,
            _KINDS[tensor.dtype],
            start,
            blocks,
            end,
        )
    keys = launch("extremes", end, 8 * starts[-1], table)

    def extremes() -> list[Pairs]:
        found = np.frombuffer(keys(), np.int32).reshape(-1, 2) ^ _COMPLEMENTED
        pairs = np.where(found < 0, found & 0x7FFFFFFF, ~found).view(np.float32).tolist()
        return [pairs[start:stop] for start, stop in pairwise(starts)]

    return extremes
