"""Layers and networks for the tiled kernels, and a way to run those in Triton's interpreter."""

import random
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import torch
from monai.networks.blocks.mednext_block import MedNeXtDownBlock, MedNeXtUpBlock
from monai.networks.nets import DynUNet
from torch import nn

from monai_trt.graph.matching import shape_of
from monai_trt.graph.precision import LOW, Precision, lowered
from monai_trt.kernels import triton_compiler
from monai_trt.kernels.nodes import Kernel, can_be_channels_last, kernel_of
from monai_trt.kernels.tiled import matcher
from monai_trt.kernels.tiled.layer import layer_of
from monai_trt.kernels.tiled.settings import tiles
from tests.graph.rewrites.cases import model_of, node


def random_layer(seed, precision="fp16"):
    """A lowered graph of one marked convolution, an input, and what PyTorch makes of it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, is_depthwise, is_transposed = rng.choice([2, 3, 3]), seed % 3 == 0, seed % 4 == 0
    inputs = rng.choice([2, 3, 8, 12, 24, 64] + [1] * (not is_depthwise))
    outputs = inputs if is_depthwise else rng.choice([1, 5, 8, 40, 136])
    sizes, kernel, stride, dilation = (
        [rng.choice(values) for _ in range(rank)] for values in ([5, 6, 9], [1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = [d * (k // 2) - rng.randint(0, k // 4) for k, d in zip(kernel, dilation, strict=True)]
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    groups = inputs if is_depthwise else 1
    layer = kind(inputs, outputs, kernel, stride, padding, dilation=dilation, groups=groups, bias=seed % 5 > 0)
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    x, layer = torch.randn(2, inputs, *sizes).to(dtype).float(), layer.to(dtype).float()
    weights = {name: weight.detach().numpy() for name, weight in layer.named_parameters()}
    settings = {"strides": stride, "pads": padding * 2, "dilations": dilation, "group": groups}
    made = node("ConvTranspose" if is_transposed else "Conv", ",".join(["x", *weights]), "y", **settings)
    model = model_of([made], {"x": list(x.shape)}, weights)
    matcher.mark(model.graph[0], rng.choice(tiles(layer_of(model.graph[0]).geometry)))
    return lowered(model, Precision(precision)), x, layer(x).detach()


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.wide, self.narrow = nn.Conv3d(1, 8, 7, 2, 3), nn.Conv3d(8, 16, 1), nn.Conv3d(16, 8, 3, 1, 1)
        self.head = nn.Conv3d(9, 3, 1)

    def forward(self, x):
        y = nn.functional.elu(self.stem(x), 0.5)
        y = (self.narrow(nn.functional.silu(self.wide(y))) + y).relu()
        return self.head(torch.cat([y, y.mean(1, keepdim=True)], 1))


def mednext():
    options = {"kernel_size": 3, "expansion_ratio": 2, "use_residual_connection": True}
    return nn.Sequential(nn.Conv3d(1, 8, 1), MedNeXtDownBlock(8, 16, **options), MedNeXtUpBlock(16, 8, **options))


NETWORKS = {
    "bottleneck": Bottleneck,
    "MedNeXt": mednext,
    "thick slices": lambda: DynUNet(3, 1, 3, [[1, 3, 3], 3, 3], [1, [1, 2, 2], 2], [[1, 2, 2], 2], filters=[8, 16, 8]),
}
SHAPE = (2, 1, 4, 8, 12)


def mark_all(model, *_):
    for each in model.graph:
        if layer := layer_of(each):
            matcher.mark(each, tiles(layer.geometry)[0])


def interpreting():
    """A kernel's constants take the place of its code."""

    def compiled(folder, function, pointers, constants, blocks, *_):
        return Kernel(function, (blocks, 1), 0, 0, constants)

    return patch.object(triton_compiler, "compiled", compiled)


def interpret(link, *inputs):
    from monai_trt.kernels.tiled import source

    def stored(value, tensor):
        tensor = tensor.half() if value.dtype == LOW["fp16"] else tensor
        return (tensor.movedim(1, -1) if can_be_channels_last(value) else tensor).contiguous()

    kernel, batch, given = kernel_of(link), len(inputs[0]), iter(map(stored, link.inputs, inputs))
    outputs = [stored(value, torch.full([batch, *shape_of(value)[1:]], torch.nan)) for value in link.outputs]
    operands = [next(given) if is_given else torch.empty(1) for is_given in kernel.given]
    weights = torch.tensor(np.frombuffer(kernel.weights, np.float16))
    settings = triton_compiler.record(kernel.cubin["S"])
    getattr(source, kernel.function)[*kernel.blocks, batch](*operands, *outputs, weights, settings)
    return [
        (tensor.movedim(-1, 1) if can_be_channels_last(value) else tensor).float()
        for value, tensor in zip(link.outputs, outputs, strict=True)
    ]


def is_tiled(link):
    return isinstance(link, ir.Node) and link.op_type in ("dense", "depthwise")
