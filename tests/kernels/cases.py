"""Networks for our own kernels, each with the kernels that it should get once their size limits are lifted."""

import inspect
import math
import random
from dataclasses import dataclass

import pytest
import torch
from monai.networks.blocks import ChannelSELayer, SpatialAttentionBlock, UnetResBlock
from monai.networks.blocks.mednext_block import MedNeXtDownBlock, MedNeXtUpBlock
from monai.networks.nets import DenseNet, DynUNet, UNet
from monai.networks.nets.autoencoderkl import AEKLResBlock
from torch import nn

from monai_trt import BuildError
from monai_trt.kernels.attention import matcher as attention_matcher
from monai_trt.kernels.attention import ways as attention_ways
from monai_trt.kernels.convolution import matcher as convolution_matcher
from monai_trt.kernels.partition.layout import is_channels_last
from monai_trt.reporting import Log
from tests.graphs import export
from tests.helpers import THREADS, rand
from tests.networks import Attentive

LOG = Log(None, "net")


def lift_limits(monkeypatch):
    monkeypatch.setattr(attention_matcher, "LEAST_SCORES", 2**12)
    monkeypatch.setattr(attention_matcher, "LEAST_OF_A_LAYER", 2**12)
    monkeypatch.setattr(attention_ways, "LEAST_KEYS_FOR_A_SHIFT", 0)
    monkeypatch.setattr(convolution_matcher, "LEAST_WORK", 0)
    monkeypatch.setattr(convolution_matcher, "LEAST_OF_A_LAYER", 0)


def refuse_formats(monkeypatch):
    """TensorRT fails on any engine that has an image with its channels last at an edge."""

    def set_formats(network, graph):
        if any(map(is_channels_last, (*graph.inputs, *graph.outputs))):
            raise BuildError("no such format")

    monkeypatch.setattr("monai_trt.backends.tensorrt.build._set_formats", set_formats)


@pytest.fixture(autouse=True)
def small_kernels(monkeypatch):
    lift_limits(monkeypatch)


@dataclass
class Lottery:
    """A timer by which the backend always loses: to the first variant, or with a seed to a random one."""

    seed: int | None = None
    threads = THREADS
    has_own_convolutions = True

    def kernels(self, key, make):
        if "cudnn" in str(key):  # it gets what no kernel takes
            return 3
        if key[0] == "cublas" and self.seed is None:
            return 0.9e-6
        return 1e-6 if self.seed is None else 1 + random.Random(f"{self.seed}{key}").random()

    def backend(self, node):
        return math.inf

    def floor(self, operations, elements):
        return 1e-3


def graph_of(model, x, precision="fp16", **args):
    name, *_ = inspect.signature(model.forward).parameters
    return export(model, {name: x}, precision, **args)[0]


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


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.wide, self.narrow = nn.Conv3d(1, 8, 7, 2, 3), nn.Conv3d(8, 16, 1), nn.Conv3d(16, 8, 3, 1, 1)
        self.head = nn.Conv3d(9, 3, 1)

    def forward(self, x):
        y = nn.functional.elu(self.stem(x), 0.5)
        y = (self.narrow(nn.functional.silu(self.wide(y))) + y).relu()
        return self.head(torch.cat([y, y.mean(1, keepdim=True)], 1))


class Skip(nn.Module):
    """A norm over two joined images, with a group that has channels of both."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.norm = conv(), conv(16, 32), trained(nn.GroupNorm(4, 48))
        self.conv, self.shortcut = conv(48, 16), nn.Conv3d(48, 16, 1)

    def forward(self, x):
        both = torch.cat([self.left(x), self.right(x)], 1)
        return self.conv(nn.functional.silu(self.norm(both))) + self.shortcut(both)


def grouped():
    """cuDNN reads and writes both layouts, with a bias and without."""
    layers = conv(16, 32, groups=4, bias=False), nn.ReLU(), conv(32, 12, groups=2, stride=2), conv(12, 8, groups=4)
    return nn.Sequential(conv(), *layers, conv(8, 16, groups=2, dilation=(1, 2, 1), bias=False))


def mednext():
    options = {"kernel_size": 3, "expansion_ratio": 2, "use_residual_connection": True}
    return nn.Sequential(nn.Conv3d(1, 8, 1), MedNeXtDownBlock(8, 16, **options), MedNeXtUpBlock(16, 8, **options))


def thick_slices():
    return DynUNet(3, 1, 3, [[1, 3, 3], 3, 3], [1, [1, 2, 2], 2], [[1, 2, 2], 2], filters=[8, 16, 8])


def unetr_blocks():
    """The first adds two norms, and the second a norm and its input."""
    return nn.Sequential(*(UnetResBlock(3, inputs, 16, 3, 1, "instance") for inputs in (1, 16)))


def normed(layer, channels):
    norm = trained(nn.GroupNorm(channels, channels))
    return nn.Sequential(layer(8, channels, 1), norm, nn.PReLU(), layer(channels, 8, 1))


class Doubling(nn.Module):
    """With a sum, without one, and of an image that no kernel gives."""

    def __init__(self, layer, mode):
        super().__init__()
        self.convs, self.up = nn.ModuleList(layer(16, 16, 1) for _ in range(4)), nn.Upsample(scale_factor=2, mode=mode)

    def forward(self, x):
        skip = self.convs[0](self.up(x))
        return self.up(self.convs[1](x)) + skip, self.convs[3](self.up(self.convs[2](x)))


def mixed(layer, mode, inputs):
    """Doublings before convolutions with long sums: one with a norm after it, and one with an activation."""
    first, second = (nn.Upsample(scale_factor=2, mode=mode) for _ in range(2))
    normed = first, layer(inputs, 96, 3, padding=1), group_norm(96), layer(96, inputs, 1)
    return nn.Sequential(layer(8, inputs, 1), *normed, second, layer(inputs, 128, 3, padding=1, bias=False), nn.ELU())


def densenet():
    """Batch norms before pointwise convolutions, joins that are read again, and both kinds of pooling."""
    model = DenseNet(3, 1, 2, init_features=16, growth_rate=16, block_config=(2, 2), bn_size=1)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm3d)):
        norm.running_mean.normal_(0, 0.3), norm.running_var.uniform_(0.5, 2), nn.init.normal_(norm.bias)
    return model.features


class Excited(nn.Module):
    """As in EfficientNet and MobileNet, with pointwise convolutions."""

    def __init__(self, channels, hidden, activation, gate):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(channels, hidden, 1), activation, nn.Conv2d(hidden, channels, 1), gate)

    def forward(self, x):
        return self.layers(x.mean((2, 3), keepdim=True)).expand_as(x) * x


def telling(model):
    """Seeded excitations would give every channel a scale near one half."""
    for layer in (each for each in model.modules() if isinstance(each, Excited | ChannelSELayer)):
        for weight in layer.parameters():
            weight.data *= 4
    return model


def mobilenet():
    """The first excitation goes into the next convolution, and the second follows cuDNN."""
    inverted = nn.Conv2d(8, 24, 1), nn.ReLU6(), nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.Hardswish()
    first, second = Excited(24, 6, nn.SiLU(), nn.Sigmoid()), Excited(16, 35, nn.ReLU(), nn.Hardsigmoid())
    grouped = nn.Conv2d(16, 16, 3, padding=1, groups=2), nn.Hardtanh(0, 0.2)
    return telling(nn.Sequential(*inverted, first, nn.Conv2d(24, 16, 1), *grouped, second))


def senet():
    """With linear layers, and a sum and an activation after them."""
    return telling(nn.Sequential(conv(16, 40), nn.ReLU(), ChannelSELayer(3, 40, 4, add_residual=True), nn.SiLU()))


class Growing(nn.Module):
    """A dense block as in torchvision, which joins all earlier results anew for each layer."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(max(8 * count, 8), 8, 1) for count in range(5))

    def forward(self, x):
        parts = [self.convs[0](x)]
        for layer in self.convs[1:]:
            parts.append(layer(torch.cat(parts, 1)))
        return torch.cat(parts, 1), torch.cat(parts[:3], 2)


def pools():
    averages = (nn.AvgPool2d(3, (1, 2), 1, count_include_pad=counts) for counts in (True, False))
    return nn.Sequential(nn.Conv2d(8, 24, 1), *averages, nn.MaxPool2d((3, 2), (2, 1), 1))


VOLUME, SCAN = (2, 16, 5, 9, 7), (2, 1, 4, 8, 12)
CASES = {
    "activations": (Activations, VOLUME, {"streamed": 6, "affine": 5}),
    "sums": (Sums, VOLUME, {"dense": 1, "streamed": 5, "affine": 1}),
    "unfused": (Unfused, VOLUME, {"dense": 1, "affine": 4, "streamed": 5, "normalise": 3}),
    "shapes": (Shapes, VOLUME, {"dense": 1, "streamed": 1}),
    "skip": (Skip, VOLUME, {"streamed": 3, "dense": 1, "affine": 1}),
    "UNETR": (unetr_blocks, SCAN, {"dense": 2, "affine": 5, "streamed": 3, "normalise": 2}),
    "shortcut": (lambda: AEKLResBlock(3, 32, 4, 1e-6, 16), (2, 32, 5, 9, 7), {"streamed": 2, "dense": 1, "affine": 1}),
    "bottleneck": (Bottleneck, SCAN, {"dense": 3, "streamed": 1}),
    "grouped": (grouped, VOLUME, {"streamed": 1, "cudnn": 4, "normalise": 1}),
    "MedNeXt": (mednext, SCAN, {"dense": 7, "sliding": 1, "depthwise": 1, "affine": 2}),
    "thick slices": (thick_slices, SCAN, {"dense": 10, "affine": 10, "normalise": 5, "streamed": 3}),
    "alone": (lambda: conv().half(), VOLUME, {"streamed": 1}),  # it reads the input and writes the output
    "2D": (lambda: normed(nn.Conv2d, 40), (2, 8, 13, 11), {"dense": 2, "affine": 1}),
    "UNet": (
        lambda: UNet(2, 3, 8, (8, 16), (2,), num_res_units=1),
        (2, 3, 8, 12),
        {"dense": 6, "affine": 3, "normalise": 3},
    ),
    "3 channels": (lambda: normed(nn.Conv2d, 3), (2, 8, 6, 12), {"dense": 2, "affine": 1}),
    "trilinear": (lambda: Doubling(nn.Conv3d, "trilinear"), (2, 16, 1, 5, 4), {"dense": 4, "doubling": 2}),
    "bilinear": (lambda: Doubling(nn.Conv2d, "bilinear"), (2, 16, 7, 3), {"dense": 4, "doubling": 2}),
    "nearest": (lambda: Doubling(nn.Conv3d, "nearest"), (2, 16, 3, 2, 5), {"dense": 4, "doubling": 2}),
    "mixed": (
        lambda: mixed(nn.Conv3d, "trilinear", 64),
        (2, 8, 5, 1, 3),
        {"dense": 2, "doubling": 2, "streamed": 2, "mixing": 2, "affine": 1},
    ),
    "mixed in 2D": (lambda: mixed(nn.Conv2d, "bilinear", 192), (2, 8, 17, 5), {"dense": 4, "mixing": 2, "affine": 1}),
    "DenseNet": (densenet, (2, 1, 16, 18, 21), {"dense": 6, "streamed": 4, "pooling": 2, "normalise": 3}),
    "growing joins": (Growing, (2, 8, 5, 6), {"dense": 5, "normalise": 4}),
    "MobileNet": (
        mobilenet,
        (2, 8, 9, 6),
        {"dense": 2, "sliding": 1, "cudnn": 1, "normalise": 2, "moments": 1, "excitation": 2},
    ),
    "SENet": (senet, VOLUME, {"streamed": 1, "excitation": 1, "normalise": 1}),
    "pools": (pools, (2, 8, 9, 13), {"dense": 1, "pooling": 3}),
    "attention": (Attentive, (2, 8, 4, 4, 8), {"dense": 1, "shifted": 3, "view": 1, "cublas": 1}),
    "attention block": (
        lambda: nn.Sequential(
            conv(8, 32), SpatialAttentionBlock(3, 32, 16, 8, use_flash_attention=True), nn.AvgPool3d(2)
        ),
        (2, 8, 4, 6, 8),
        {"dense": 1, "affine": 1, "normalise": 1, "cublas": 1, "flash": 1, "linear": 1, "view": 3, "pooling": 1},
    ),
}


def case(name):
    make, shape, kernels = CASES[name]
    model = make().eval()
    return model, rand(*shape, dtype=next(model.parameters()).dtype), kernels


RANGED = [
    "mixed",
    "activations",
    "skip",
    "UNETR",
    "grouped",
    "thick slices",
    "UNet",
    "nearest",
    "bilinear",
    "DenseNet",
    "MobileNet",
    "SENet",
    "pools",
    "attention",
]


def range_around(model, x):
    """As `input_profiles`: from an input's sizes to three times those."""
    name, *_ = inspect.signature(model.forward).parameters
    return [{name: [x.shape, x.shape, (4, x.shape[1], *(3 * size for size in x.shape[2:]))]}]


def grown(x, batch, *factors):
    return rand(batch, x.shape[1], *(size * factor for size, factor in zip(x.shape[2:], factors, strict=False)))


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else result
