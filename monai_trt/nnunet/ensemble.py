"""The logits of one window: the mean over its mirrored copies, which go through a network as one batch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from monai_trt.api import status
from monai_trt.process.side_by_side import side_by_side
from monai_trt.runs.errors import JobError

_CHANNELS = 64  # of a U-Net's widest tensor at full resolution
_MOST_SLICES = 8


@dataclass
class FoldEnsemble:
    """The folds' networks. A window has three axes, so that of a 2D network is a stack of slices."""

    networks: Sequence[nn.Module]
    patch: tuple[int, ...]
    classes: int
    mirror_axes: tuple[int, ...]
    device: torch.device
    autocast: bool
    _is_cold: bool = field(default=True, init=False)

    @property
    def batch_limit(self) -> int:
        """How many patches a call may take. It depends only on the device's model, so that stored engines fit."""
        values = 2**27
        if self.device.type == "cuda":  # TensorRT's tensors have fewer than 2³¹ values
            values = min(torch.cuda.get_device_properties(self.device).total_memory // 16, 2**30)
        return max(values // (math.prod(self.patch) * self._widest), 1)

    def window(self, depth: int) -> tuple[int, ...]:
        """The size of a window in an image of `depth` slices."""
        if len(self.patch) == 3:
            return self.patch
        slices = min(max(self.batch_limit // 2 ** len(self.mirror_axes), 1), _MOST_SLICES)
        return (slices if depth > 1 else 1, *self.patch)

    def logits(self, window: torch.Tensor, networks: Sequence[nn.Module]) -> torch.Tensor:
        """The mean logits of `networks` for a window, on the window's device. Both have their channels first."""
        batch = (window[None] if len(self.patch) == 3 else window.transpose(0, 1)).to(self.device).contiguous()
        with torch.autocast(self.device.type, torch.float16 if self.autocast else None, self.autocast):
            mean = self._mirrored(networks[0], batch, self.mirror_axes)
            for count, network in enumerate(networks[1:], 2):
                mean = mean.lerp(self._mirrored(network, batch, self.mirror_axes), 1 / count)
        return (mean[0] if len(self.patch) == 3 else mean.transpose(0, 1)).to(window.device)

    def each_logits(self, window: torch.Tensor, groups: Sequence[Sequence[nn.Module]]) -> Iterator[torch.Tensor]:
        """Yields the `logits` of each group. Folds that have no engine yet get theirs side by side.

        The first goes alone, since the others reuse its graph.
        """
        calls = [partial(self.logits, window, group) for group in groups]
        is_first, self._is_cold = self._is_cold, False
        yield calls.pop(0)()
        # Each holds its logits while it waits, and together they may take as much as a call's widest tensor.
        at_once = self._widest // self.classes if is_first and status(self.networks[0]) else 1
        for start in range(0, len(calls), at_once):
            answers = side_by_side(calls[start : start + at_once])
            while answers:
                yield answers.pop(0)  # and no longer held here

    @property
    def _widest(self) -> int:
        return max(_CHANNELS, 2 * self.classes)

    def _mirrored(self, network: nn.Module, batch: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
        if not axes:
            logits, expected = network(batch), (len(batch), self.classes, *self.patch)
            if getattr(logits, "shape", None) != expected:
                raise JobError(f"the network must return one tensor of the shape {expected}. Check its trainer")
            return logits
        dim, others = axes[0] + 2, axes[1:]
        if len(batch) * 2 ** len(axes) <= self.batch_limit:
            plain, flipped = self._mirrored(network, torch.cat([batch, batch.flip(dim)]), others).chunk(2)
        else:
            plain, flipped = (self._mirrored(network, copy, others) for copy in (batch, batch.flip(dim)))
        return flipped.flip(dim).lerp_(plain, 0.5)
