"""Attention in the forms that networks give it, each with the inputs of two calls and the nodes that may remain."""

import copy
import math
from dataclasses import dataclass, field
from unittest.mock import patch

import onnx_ir as ir
import torch
from monai.networks.blocks import CrossAttentionBlock, SABlock
from monai.networks.nets.swin_unetr import WindowAttention
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from monai_trt.bench.foundation import SamEncoder
from monai_trt.kernels.attention import matcher, ways
from monai_trt.kernels.nodes import kernel_of
from monai_trt.kernels.partition import with_kernels
from monai_trt.runtime.cuda.attention import FusedAttention, heads_of
from monai_trt.runtime.cuda.launch import serialised
from tests.helpers import assert_same
from tests.kernels import imitation
from tests.kernels.cases import LOG, Lottery

KERNELS = ("attend", "flash", "fused_attention", "measure")


def lift_limits(monkeypatch):
    monkeypatch.setattr(matcher, "LEAST_SCORES", 0)
    monkeypatch.setattr(matcher, "LEAST_OF_A_LAYER", 0)
    monkeypatch.setattr(ways, "LEAST_FOR_POLYNOMIALS", 0)


@dataclass
class Picks(Lottery):
    """A timer by which one way to compute an attention wins, or else the first."""

    way: object = None
    offered: list = field(default_factory=list)

    def kernels(self, key, make):
        self.offered += [key[0]] if key[0] not in self.offered else []
        return 1 if key[0] == self.way or (self.way and getattr(key[0], "name", None) == self.way) else 2


class Packed(nn.Module):
    """Self-attention from one projection. `attend` takes the input, the queries, the keys and the values."""

    def __init__(self, size, attend=None, heads=2, **buffers):
        super().__init__()
        self.heads, self.packed, self.merge = heads, nn.Linear(16, 3 * heads * size), nn.Linear(heads * size, 16, False)
        self.attend = attend or plain
        nn.init.normal_(self.packed.weight, std=0.3)  # so that some keys count far more than others
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        operands = self.packed(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.merge(self.attend(self, x, *operands).transpose(1, 2).flatten(2))


def plain(self, x, q, k, v):
    return scaled_dot_product_attention(q, k, v)


def causal(self, x, q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)


def padded(self, x, q, k, v):
    """The first sample's queries see no key."""
    return scaled_dot_product_attention(q, k, v, x[:, None, None, :, 0] > 0.25)


def lowest(self, x, q, k, v):
    """As in Hugging Face's models. The first sample's queries see all keys alike."""
    hidden = (x[:, None, None, :, 0] <= 0.25).to(x.dtype) * torch.finfo(torch.float32).min
    return scaled_dot_product_attention(q, k, v, hidden)


def biased(self, x, q, k, v):
    return scaled_dot_product_attention(q, k, v, self.bias)


def filled(self, x, q, k, v):
    scores = torch.einsum("bhxd,bhyd->bhxy", q, k) / 4 + self.bias
    hidden = (x[:, :, None, 1] > x[:, None, :, 1] + 0.5)[:, None]
    return torch.einsum("bhxy,bhyd->bhxd", scores.masked_fill(hidden, -math.inf).softmax(-1), v)


VECTORS = {
    axis: torch.linspace(0, 999, size * size * 24).sin().view(size, size, 24)
    for axis, size in zip("zyx", (3, 4, 6), strict=True)
}


def in_a_volume(self, x, q, k, v):
    """Relative positions along three axes of different lengths."""
    grid, scores = (0.2 * q).unflatten(2, (3, 4, 6)), (0.1 * q @ k.mT).unflatten(3, (3, 4, 6))
    for axis, shape in zip("xzy", [(1, 1, 6), (3, 1, 1), (1, 4, 1)], strict=True):
        distances = torch.einsum(f"bhzyxc,{axis}kc->bhzyxk", grid, getattr(self, axis))
        scores = scores + distances.flatten(2, 4).unflatten(3, shape)
    return scores.flatten(3).softmax(-1) @ v


def rotated(self, x, q, k, v):
    """Neither the queries nor the keys are views of the projection, and the keys come transposed."""
    return (q.flip(3) * 0.2 @ k.mT.tanh()).softmax(-1) @ v


class Windows(nn.Module):
    """Swin's bias for each head, and its mask for each window, of which two are equal."""

    def __init__(self):
        super().__init__()
        self.attention = WindowAttention(32, 2, (3, 5, 5), qkv_bias=True)
        nn.init.normal_(self.attention.relative_position_bias_table)
        self.register_buffer("regions", torch.randint(3, (2, 75))[[0, 1, 0]].float())

    def forward(self, x):
        apart = self.regions[:, None] - self.regions[:, :, None]
        return self.attention(x.flatten(0, 1), apart.masked_fill(apart != 0, -100.0))


class Cross(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = CrossAttentionBlock(96, 2, hidden_input_size=16, context_input_size=16, qkv_bias=True)

    def forward(self, x):
        return self.block(4 * x[:, :21], 4 * x)


class Standard(nn.Module):
    """Torch's own layer has the tokens before the samples."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        return self.attention(2 * x, x, x, need_weights=False)[0]


class Sam(nn.Module):
    def __init__(self, side, grid, heads=2):
        super().__init__()
        self.attention = SamEncoder(16 * grid, 16 * heads, 1, heads, side).blocks[0].attention[1]
        for table in (self.attention.rows, self.attention.columns):
            nn.init.normal_(table, std=0.5)

    def forward(self, x):
        return self.attention(x)


def decomposed(*grid):
    """MONAI adds the distances to the scores one by one, as the original SAM does."""
    block = SABlock(32, 2, rel_pos_embedding="decomposed", input_size=grid)
    for table in block.rel_positional_embedding.rel_pos_arr:
        nn.init.normal_(table, std=0.5)
    return block


def bias_with_a_hidden_row():
    bias = torch.randn(2, 70, 70)
    bias[1, 5], bias[0, :, 64:] = -math.inf, -math.inf
    return bias


@dataclass
class Case:
    make: object
    shape: tuple
    other: tuple | None = None  # a second shape in the same range
    kernels: tuple = ("flash",)
    packed: int = 3  # of the queries, keys and values are read from a projection

    def network(self):
        torch.manual_seed(0)
        return self.make().eval()

    def ranges(self):
        shapes = (self.shape, self.other)
        corners = [tuple(map(min, *shapes)), self.shape, tuple(map(max, *shapes))] if self.other else None
        return {"input_profiles": [{"x": corners}]} if corners else {}

    def inputs(self):
        for shape in filter(None, (self.shape, self.other)):
            x = torch.randn(shape)
            x[0, ..., 0] = -1
            yield x


CASES = {
    "plain": Case(lambda: Packed(64), (2, 69, 16)),
    "ranged": Case(lambda: Packed(80), (2, 64, 16), (3, 131, 16)),
    "causal": Case(lambda: Packed(24, causal), (2, 150, 16), (3, 150, 16)),
    "wide": Case(lambda: Packed(256, heads=1), (2, 70, 16), packed=3),
    "padded": Case(lambda: Packed(16, padded), (2, 70, 16), (3, 9, 16)),
    "lowest": Case(lambda: Packed(72, lowest), (2, 72, 16)),
    "biased": Case(lambda: Packed(32, biased, bias=bias_with_a_hidden_row()), (2, 70, 16), (3, 70, 16)),
    "filled": Case(lambda: Packed(96, filled, bias=torch.randn(2, 1, 67)), (2, 67, 16)),
    "rotated": Case(lambda: Packed(16, rotated, heads=8), (2, 20, 16), (3, 20, 16), packed=1),
    "cross": Case(Cross, (2, 80, 16), (3, 80, 16)),
    "standard": Case(Standard, (2, 30, 16), packed=0),
    "windows": Case(Windows, (2, 3, 75, 32), (3, 3, 75, 32)),
    "SAM's windows": Case(lambda: Sam(9, 10), (2, 10, 10, 32), (3, 10, 10, 32), ("measure", "flash")),
    "SAM's grid": Case(lambda: decomposed(3, 32), (2, 96, 32), kernels=("measure", "flash")),
    "three axes": Case(lambda: Packed(24, in_a_volume, **VECTORS), (2, 72, 16), kernels=("measure", "flash")),
    "long": Case(lambda: Packed(32, heads=1), (1, 1030, 16), kernels=("attend",)),
}


def fused(graph, timer):
    return with_kernels(graph.model, graph.conditions.profiles, False, timer, LOG)


def kernels_in(model):
    return tuple(node.op_type for node in model.graph if node.op_type in KERNELS)


def interpret(node, shapes, inputs, outputs):
    kernel = kernel_of(node)
    if node.op_type == "fused_attention":  # a CPU has neither library
        step = FusedAttention(serialised(node), torch.device("cpu"))
        *operands, result = heads_of(step._geometry, *inputs, *outputs)
        options = {name: kernel.settings[name] for name in ("scale", "is_causal")}
        return result.copy_(scaled_dot_product_attention(*operands, **options))
    return imitation.interpret(node, shapes, inputs, outputs)


def assert_computes(model, graph, way, inputs, launch, device="cpu"):
    """The graph gives what the network gives in float64, when `launch` runs its attention and ONNX Runtime the rest."""

    def imitate(node, *operands):
        if node.op_type not in KERNELS:
            return usual(node, *operands)
        types = imitation.DTYPES | {ir.DataType.INT32: torch.int32}
        given = [x.to(device, types[value.dtype]).contiguous() for value, x in zip(node.inputs, operands, strict=True)]
        shapes = [tuple(x.shape) for x in given]
        if node.op_type == "fused_attention":
            (shape,) = FusedAttention(serialised(node), torch.device("cpu")).results(*shapes)
        else:
            (shape,) = imitation.launch_of(node, shapes).results
        memory = torch.full((math.prod(shape) + 64,), math.nan, dtype=types[node.outputs[0].dtype], device=device)
        launch(node, shapes, given, [memory[:-64].view(shape)])
        assert memory[-64:].isnan().all()
        return [memory[:-64].view(shape).float().cpu()]

    usual, exact = imitation.imitate, copy.deepcopy(model).cpu().double()
    for x in inputs:
        with patch.object(imitation, "imitate", imitate), torch.no_grad():
            assert_same(imitation.imitated(fused(graph, Picks(way=way)), x)[0].double(), exact(x.double()), 4e-3)
