"""MAISI's decoder, cut before each norm, so that the norm's moments can come from a whole volume.

Images have their channels last, as the kernels hold them, so they pass from one engine to the next without a copy.
"""

from itertools import pairwise
from typing import Any

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiResBlock, MaisiUpsample
from torch import nn
from torch.nn.functional import interpolate, silu


class Stage(nn.Module):
    """One convolution, with what comes just before and after it. It shares the decoder's weights."""

    def __init__(
        self,
        convolution: Any,
        norm: Any = None,
        *,
        activates: bool = False,
        doubles: bool = False,
        shortcut: Any = None,
    ) -> None:
        """A stage with a `shortcut` opens a residual block, which the next one closes."""
        super().__init__()
        self.convolution, self.norm, self.activates, self.doubles = convolution.conv, norm, activates, doubles
        self.interpolates = doubles and not self.convolution.is_transposed
        self.opens, self.shortcut = shortcut is not None, getattr(shortcut, "conv", None)
        self.gives_moments = False

    def forward(
        self,
        image: torch.Tensor,
        scale: torch.Tensor | None = None,
        shift: torch.Tensor | None = None,
        skip: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """Gives the `image`, each of its channels' `mean` and `mean_square`, and the `skip` if that is computed."""
        x = source = image.movedim(-1, 1)
        if scale is not None and shift is not None:
            x = silu(x * scale + shift) if self.activates else x * scale + shift
        x = self.convolution(interpolate(x, scale_factor=2.0, mode="trilinear") if self.interpolates else x)
        if skip is not None:
            x = x + skip.movedim(-1, 1)
        results = {"image": x.movedim(1, -1)}
        if self.gives_moments:
            wide, space = x.float(), (2, 3, 4)
            results |= {"mean": wide.mean(space), "mean_square": wide.pow(2).mean(space)}
        if self.shortcut is not None:
            results["skip"] = self.shortcut(source).movedim(1, -1)
        return results

    def scale_and_shift(self, moments: torch.Tensor) -> dict[str, torch.Tensor]:
        """Its norm as a scale and a shift, from the volume's `moments`: a row of means and one of mean squares."""
        norm = self.norm
        mean, mean_square = moments.view(2, norm.num_groups, -1).mean(2, keepdim=True)
        scale = norm.weight.view(norm.num_groups, -1) * ((mean_square - mean**2).clamp(min=0) + norm.eps).rsqrt()
        shift = norm.bias.view_as(scale) - mean * scale
        return {"scale": scale.float().view(1, -1, 1, 1, 1), "shift": shift.float().view(1, -1, 1, 1, 1)}


def stages_of(decoder: Any) -> nn.ModuleList:
    """The decoder as a list of stages that share its weights."""
    first, *blocks, norm, last = decoder.blocks
    stages = [Stage(first)]
    for block in blocks:
        if isinstance(block, MaisiUpsample):
            stages.append(Stage(block.conv, doubles=True))
        else:
            assert isinstance(block, MaisiResBlock)
            stages.append(Stage(block.conv1, block.norm1, activates=True, shortcut=block.nin_shortcut))
            stages.append(Stage(block.conv2, block.norm2, activates=True))
    stages.append(Stage(last, norm))
    for stage, following in pairwise(stages):
        stage.gives_moments = following.norm is not None
    return nn.ModuleList(stages).eval()
