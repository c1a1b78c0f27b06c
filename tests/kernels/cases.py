"""Networks for our own kernels, each with the kernels that it should get once their size limits are lifted."""

import pytest
import torch
from monai.networks.blocks import UnetResBlock
from monai.networks.nets import UNet
from monai.networks.nets.autoencoderkl import AEKLResBlock
from torch import nn

from monai_trt.graph.rewrites import narrow_convolution
from monai_trt.kernels.attention import matcher as attention_matcher
from monai_trt.kernels.convolution import matcher as convolution_matcher
from monai_trt.kernels.norm import matcher as norm_matcher
from tests.helpers import rand
from tests.networks import Attentive


@pytest.fixture(autouse=True)
def small_kernels(monkeypatch):
    monkeypatch.setattr(attention_matcher, "LEAST_SCORES", 2**12)
    monkeypatch.setattr(convolution_matcher, "LEAST_VOXELS", 1)
    monkeypatch.setattr(convolution_matcher, "LEAST_SIDE", 1)
    monkeypatch.setattr(narrow_convolution, "LEAST_VOXELS", 100)
    monkeypatch.setattr(norm_matcher, "LEAST_ELEMENTS", dict.fromkeys(norm_matcher.LEAST_ELEMENTS, 1))


def trained(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


def conv(inputs=16, outputs=16, **options):
    return nn.Conv3d(inputs, outputs, 3, padding=1, **options)


def group_norm(channels=16):
    return trained(nn.GroupNorm(4, channels, eps=0.1))


class Activations(nn.Sequential):
    def __init__(self):
        activations = [nn.SiLU(), nn.ReLU(), nn.LeakyReLU(1.5), nn.PReLU(), nn.Identity()]
        super().__init__(conv(bias=False), *(layer for act in activations for layer in (group_norm(), act, conv())))


class Sums(nn.Module):
    """With a residual, of two convolutions and with a value for each channel. One sum is returned, and read again."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv3d(16, 16, 1), trained(nn.InstanceNorm3d(16, affine=True))
        self.convs = nn.ModuleList(conv() for _ in range(5))

    def forward(self, x):
        x = self.stem(x)
        first = x + self.convs[0](x)
        both = self.convs[1](first) + self.convs[2](self.norm(first))
        shifted = self.convs[3](both) + x.amax((2, 3, 4), keepdim=True)
        return first, self.convs[4](shifted) + x[:, :1] + first


class Unfused(nn.Module):
    """What a convolution must not take in: other activations, and values that have other readers."""

    def __init__(self):
        super().__init__()
        self.stem, self.convs = nn.Conv3d(16, 16, 1), nn.ModuleList(conv() for _ in range(5))
        self.norms = nn.ModuleList(group_norm() for _ in range(4))

    def forward(self, x):
        x = self.stem(x)
        smooth = self.convs[0](nn.functional.gelu(self.norms[0](x)))
        gated = self.convs[1](self.norms[1](smooth) * x.sigmoid())
        shared = self.convs[2](rectified := self.norms[2](gated).relu())
        last = self.convs[3]((normed := self.norms[3](shared)).relu())
        return rectified, normed, self.convs[4](last + x) * last


class Shapes(nn.Module):
    """Sizes, integers and a returned image cross the cuts."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv3d(16, 16, 1), conv()

    def forward(self, x):
        early = self.stem(x)
        late = self.conv(early.tanh()) * (x.flip(1) > 0) + early
        return early, late.reshape(early.shape[0] * 2, -1) / early.shape[0]


def narrow():
    return nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), group_norm(32), nn.SiLU(), nn.Conv2d(32, 8, 1))


def unetr_blocks():
    """The first adds two norms, and the second a norm and its input."""
    return nn.Sequential(*(UnetResBlock(3, inputs, 16, 3, 1, "instance") for inputs in (1, 16)))


def normed(layer, channels):
    norm = trained(nn.GroupNorm(channels, channels))
    return nn.Sequential(layer(8, channels, 1), norm, nn.PReLU(), layer(channels, 8, 1))


NORM = {"moments": 1, "affine": 1, "normalise": 1}
WIDE = {"convolution": 2, "affine": 1, "normalise": 1}
VOLUME = (2, 16, 5, 9, 7)
CASES = {
    "activations": (Activations, VOLUME, {"convolution": 6, "affine": 5}),
    "sums": (Sums, VOLUME, {"convolution": 5, "affine": 1}),
    "unfused": (Unfused, VOLUME, {"convolution": 5, "affine": 4, "moments": 1, "normalise": 4}),
    "shapes": (Shapes, VOLUME, {"convolution": 1}),
    "UNETR": (unetr_blocks, (2, 1, 5, 9, 7), {"convolution": 4, "moments": 1, "affine": 5, "normalise": 2}),
    "shortcut": (lambda: AEKLResBlock(3, 32, 4, 1e-6, 16), (2, 32, 5, 9, 7), {"convolution": 2, "affine": 1}),
    "wide": (lambda: nn.Sequential(conv(16, 128), group_norm(128), conv(128, 64)), VOLUME, WIDE),
    "alone": (lambda: conv().half(), VOLUME, {"convolution": 1}),  # it reads the input and writes the output
    "2D": (lambda: normed(nn.Conv2d, 40), (2, 8, 13, 11), NORM),
    "narrow": (narrow, (2, 32, 10, 10), NORM),
    "UNet": (lambda: UNet(2, 3, 8, (8, 16), (2,), num_res_units=1), (2, 3, 8, 12), dict.fromkeys(NORM, 3)),
    "3 channels": (lambda: normed(nn.Conv2d, 3), (2, 8, 6, 12), NORM),
    "1D": (lambda: normed(nn.Conv1d, 8), (2, 8, 99), NORM),
    "attention": (Attentive, (2, 8, 4, 4, 8), {"attend": 3}),
}


def case(name):
    make, shape, kernels = CASES[name]
    pytest.importorskip("triton" if "attend" in kernels else "cuda.bindings.nvrtc")
    model = make().eval()
    return model, rand(*shape, dtype=next(model.parameters()).dtype), kernels


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else result
