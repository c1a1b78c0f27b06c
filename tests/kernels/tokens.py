"""Small transformers and ConvNeXts, each with the kernels that it should get once the size limits are lifted."""

import random
from dataclasses import dataclass

import onnx_ir as ir
import torch
from monai.networks.blocks import TransformerBlock
from torch import nn
from torch.nn import functional

from monai_trt.kernels.layer_norm import matcher as norms
from monai_trt.kernels.linear import layer as linears
from monai_trt.kernels.linear import settings
from monai_trt.kernels.linear.pipelined import Pipelined
from monai_trt.kernels.nodes import kernel_node
from monai_trt.kernels.partition import groups
from monai_trt.kernels.tokens import ScaledSum
from tests.helpers import DEVICE
from tests.kernels import cases
from tests.kernels.cases import trained
from tests.kernels.imitation import DTYPES

WIDTH = 64


def lift_limits(monkeypatch):
    cases.lift_limits(monkeypatch)
    monkeypatch.setattr(groups, "LEAST_OF_A_GROUP", 0)


@dataclass
class Favours(cases.Lottery):
    """A timer by which one of our kernels wins each linear layer, or cuBLAS."""

    winner: str = "linear"

    def kernels(self, key, make):
        if key[0] in ("linear", "cublas"):
            return 1 if ("pipelined" if isinstance(key[1], Pipelined) else key[0]) == self.winner else 2
        return super().kernels(key, make)


def layer_norm(width=WIDTH, **options):
    return trained(nn.LayerNorm(width, eps=1e-6, **options))


def mlp(activation, width=WIDTH, hidden=128):
    return nn.Sequential(nn.Linear(width, hidden), activation, nn.Linear(hidden, width))


class VitBlock(nn.Module):
    """As in timm, with a layer scale."""

    def __init__(self, width=WIDTH, heads=2, hidden=128, scale=0.5):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, layer_norm(width), layer_norm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp, self.gammas = mlp(nn.GELU(), width, hidden), nn.Parameter(scale * torch.rand(2, width))

    def forward(self, x):
        batch, tokens, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).reshape(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, tokens, width)
        x = x + self.proj(mixed) * self.gammas[0]
        return x + self.mlp(self.norm2(x)) * self.gammas[1]


class Vit(nn.Module):
    def __init__(self, width=WIDTH, patch=4, tokens=15, depth=2, **options):
        super().__init__()
        self.patches, self.norm, self.head = nn.Conv2d(3, width, patch, patch), layer_norm(width), nn.Linear(width, 5)
        self.token, self.places = nn.Parameter(torch.randn(1, 1, width)), nn.Parameter(torch.randn(tokens + 1, width))
        self.blocks = nn.Sequential(*(VitBlock(width, **options) for _ in range(depth)))

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.norm(self.blocks(x + self.places))[:, 0])


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextBlock(nn.Module):
    def __init__(self, width, scale=0.5):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 7, padding=3, groups=width), layer_norm(width)
        self.mlp, self.gamma = mlp(nn.GELU(), width, 4 * width), nn.Parameter(scale * torch.rand(width))

    def forward(self, x):
        y = self.mlp(self.norm(self.conv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return y * self.gamma.reshape(1, -1, 1, 1) + x


def convnext(widths=(16, 32), depths=(2, 1), scale=0.5):
    layers = [nn.Conv2d(3, widths[0], 4, 4), trained(LayerNorm2d(widths[0]))]
    for before, width, depth in zip((None, *widths), widths, depths, strict=False):
        layers += [trained(LayerNorm2d(before)), nn.Conv2d(before, width, 2, 2)] if before else []
        layers += [ConvNextBlock(width, scale) for _ in range(depth)]
    return nn.Sequential(*layers)


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Gated(nn.Module):
    """SwiGLU with two layers and with one, after RMS norms."""

    def __init__(self):
        super().__init__()
        self.stem, self.norms = nn.Linear(24, WIDTH), nn.ModuleList(trained(nn.RMSNorm(WIDTH)) for _ in range(2))
        self.gate, self.up, self.both = nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 80, bias=False)
        self.downs = nn.ModuleList(nn.Linear(40, WIDTH) for _ in range(2))

    def forward(self, x):
        x = self.stem(x)
        normed = self.norms[0](x)
        x = x + self.downs[0](functional.silu(self.gate(normed)) * self.up(normed))
        gate, up = self.both(self.norms[1](x)).chunk(2, -1)
        return x + self.downs[1](functional.silu(gate) * up)


def activations():
    kinds = nn.GELU("tanh"), nn.SiLU(), QuickGelu(), nn.ReLU()
    return nn.Sequential(nn.Linear(24, WIDTH), *map(mlp, kinds), layer_norm(bias=False))


class Grids(nn.Module):
    """Tokens on a grid that could pass for an image. Both kinds of kernel read one tensor, and a view is returned."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.norm = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, padding=1), layer_norm(16)
        self.first, self.second = mlp(nn.ReLU(), 16, 24), mlp(nn.GELU(), 16, 24)

    def forward(self, x):
        x = self.stem(x)
        rows = self.norm(x).flatten(1, 2)
        total = self.first(rows).reshape(x.shape) + x
        return rows, self.conv(total), self.second(total.flatten(0, 2))


class Untaken(nn.Module):
    """What a linear layer must not take in: values read again, and sums and scales that broadcast otherwise."""

    def __init__(self):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(nn.Linear(16, 16) for _ in range(7)), layer_norm(16)
        self.by_token = nn.Parameter(torch.randn(16, 1))

    def forward(self, x):
        x = self.layers[0](x)
        scaled = (self.layers[1](x) + self.by_token).relu() + self.layers[2](x) * self.by_token
        shared = self.layers[3](scaled)
        both = self.layers[4](functional.gelu(shared)) + self.layers[5](shared).transpose(1, 2)
        return shared, self.norm(self.layers[6](both) + x[:, :1]) + both


def monai_blocks():
    return nn.Sequential(nn.Linear(24, WIDTH), *(TransformerBlock(WIDTH, 128, 2) for _ in range(2)), layer_norm())


# With each: its input's shape, its norms, and its linear layers, of which a gated pair counts as one.
NETWORKS = {
    "ViT": (Vit, (2, 3, 12, 20), (5, 8)),
    "MONAI": (monai_blocks, (2, 19, 24), (5, 9)),
    "ConvNeXt": (convnext, (2, 3, 64, 40), (5, 6)),
    "layer scale": (lambda: convnext((16,), (2,), scale=1e-6), (2, 3, 32, 32), (3, 4)),
    "grids": (Grids, (2, 8, 5, 16), (1, 4)),
    "untaken": (Untaken, (2, 16, 16), (0, 7)),
    "deep": (
        lambda: nn.Sequential(nn.Linear(24, 16), *(VitBlock(16, 2, 24) for _ in range(7)), layer_norm(16)),
        (2, 5, 24),
        (15, 29),
    ),
    "gated": (Gated, (2, 19, 24), (2, 5)),
    "activations": (activations, (2, 24), (1, 9)),
}


def counted(functions):
    """The norms and the linear layers among the functions of a plan's steps."""
    return tuple(
        sum(map(functions.count, kinds))
        for kinds in (("layer_norm", "sum_and_norm"), ("linear", "pipelined", "cublas"))
    )


TILES = [settings._TWO_BLOCKS, settings._WIDE, settings._SMALL]
CURVES = [
    (linears.IDENTITY, torch.clone),
    (linears.GELU, functional.gelu),
    (linears.TANH_GELU, nn.GELU("tanh")),
    (linears.Curve("leaky", (0.2, 0, 0)), nn.LeakyReLU(0.2)),
    (linears.Curve("smooth", (0.851, 0, 0)), QuickGelu()),
]


def _values(dtype, *shapes):
    return [ir.val(f"value_{index}", dtype, ir.Shape(shape)) for index, shape in enumerate(shapes)]


def _noise(dtype, *shape, scale=1):
    return (scale * torch.randn(shape, device=DEVICE)).to(DTYPES[dtype]).double()


def _assert_rounded(actual, expected, dtype, steps=1, carried=0):
    """`carried` is the size of what was rounded on the way."""
    bound = torch.finfo(DTYPES[dtype]).eps * (steps * (1 + expected.abs()) + carried)
    assert actual.shape == expected.shape and ((actual - expected).abs() / bound).max() <= 1


def assert_linear_computes(seed, tile, run, dtype=ir.DataType.FLOAT16, tokens=(1, 67, 600)):
    """Checks each value of a random layer's kernel against float64. `run` takes a node and its inputs.

    A number in place of a tile is the width of one of Hopper's, which rounds the products before it goes on.
    """
    multiplies = (on_hopper := isinstance(tile, int)) or tile.depth
    rng, (curve, activate), adds = random.Random(seed), CURVES[seed % 5], seed % 2
    inputs, outputs, count = (
        rng.choice([8, 72, 128, 320, 648][: 4 + on_hopper]),
        rng.choice([8, 40, 136, 256]),
        1 + (seed % 3 == 2),
    )
    matrices = [_noise(dtype, inputs, outputs, scale=2 * inputs**-0.5) for _ in range(count)]
    biases, scale = _noise(dtype, count, outputs), torch.randn(outputs, device=DEVICE)
    products = tuple(
        linears.Product(matrix.numpy(force=True).astype(dtype.numpy()), bias.numpy(force=True))
        for matrix, bias in zip(matrices, biases, strict=True)
    )
    for length in tokens:
        widths = inputs if multiplies else outputs * count, outputs, outputs
        source, addend, result = _values(dtype, *([2, length, width] for width in widths))
        total = ScaledSum(result, scale.numpy(force=True), addend, result) if adds else None
        layer = linears.Linear(source, products, result, curve, total)
        kernel = settings.kernel(
            layer, Pipelined(inputs, outputs, tile, -(-layer.columns // tile)) if on_hopper else tile
        )
        x, other = _noise(dtype, *source.shape, scale=1 if multiplies else 4), _noise(dtype, *addend.shape)
        (actual,) = run(kernel_node(kernel, [source, addend if adds else None], [result]), *[x, other][: 1 + adds])
        if multiplies:
            gate, *factor = (x @ matrix + bias for matrix, bias in zip(matrices, biases, strict=True))
        else:
            gate, *factor = x.unflatten(-1, (-1, count)).unbind(-1)
        expected = activate(gate) * (factor[0] if factor else 1)
        carried = on_hopper * count * (gate * (factor[0] if factor else 1) * (scale if adds else 1)).abs()
        _assert_rounded(actual, expected * scale + other if adds else expected, dtype, count, carried)


def assert_norm_computes(width, adds, centres, run, dtype=ir.DataType.FLOAT16):
    """In the first sample, the mean is far larger than the spread."""
    source, addend, result, total = _values(dtype, *[[3, 23, width]] * 4)
    gamma, beta, scale = torch.randn(3, width, device=DEVICE)
    x, other = _noise(dtype, *source.shape), _noise(dtype, *source.shape)
    x[0], other[0] = (x[0] + 200).to(DTYPES[dtype]), (other[0] + 200).to(DTYPES[dtype])
    norm = norms.LayerNorm(source, result, gamma.numpy(force=True), beta.numpy(force=True), 1e-3, centres)
    if adds:
        node = kernel_node(
            norms.kernel(norm, ScaledSum(source, scale.numpy(force=True), addend, total)),
            [source, addend],
            [result, total],
        )
        actual, summed = run(node, x, other)
        _assert_rounded(summed, x * scale + other, dtype)
        x = summed.double()
    else:
        (actual,) = run(kernel_node(norms.kernel(norm), [source], [result]), x)
    normed = (functional.layer_norm if centres else functional.rms_norm)(x, [width], eps=1e-3)
    _assert_rounded(actual, normed * gamma + beta, dtype)
