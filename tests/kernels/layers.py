"""Random convolutions with random neighbours, and a check of one variant's kernels against PyTorch."""

import random
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch
from torch import nn

from monai_trt.graph.precision import Precision, lowered
from monai_trt.kernels import partition
from monai_trt.kernels.convolution.fusion import Fusion, Region
from monai_trt.kernels.convolution.layer import layer_of
from monai_trt.kernels.convolution.nodes import alone
from monai_trt.kernels.neighbours import IDENTITY, Activation
from tests.graph.rewrites.cases import model_of, node
from tests.helpers import DEVICE
from tests.kernels.imitation import activated, scaled

ACTIVATIONS = [
    IDENTITY,
    Activation("leaky", 0),
    Activation("leaky", 0.2),
    Activation("silu"),
    Activation("gelu"),
    Activation("elu", 0.5),
    Activation("clip", 0.7),
    Activation("hardswish"),
]


@dataclass
class Case:
    module: nn.Module
    region: Region
    shape: list[int]
    dtype: torch.dtype

    def variants(self, family):
        return list(family.variants(self.region.fusion, self.region.fusion.geometry.sizes(self.shape)))


def case_of(module, shape, precision="fp16", **neighbours):
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    module.to(dtype).float().requires_grad_(False)
    weights = {name: weight.numpy() for name, weight in module.named_parameters()}
    settings = {"strides": module.stride, "pads": module.padding * 2, "dilations": module.dilation}
    settings |= {"group": module.groups, "output_padding": module.output_padding if module.transposed else None}
    made = node("ConvTranspose" if module.transposed else "Conv", ",".join(["x", *weights]), "y", **settings)
    model = model_of([made], {"x": shape}, weights)
    partition.mark(model)
    (low,) = (each for each in lowered(model, Precision(precision)).graph if each.op_type != "Cast")
    layer, result = layer_of(low), low.outputs[0]
    names = {place: activation.name for place, activation in neighbours.items() if isinstance(activation, Activation)}
    slopes = tuple((neighbours.get(place) or IDENTITY).slope for place in ("before", "after", "last"))
    fusion = Fusion(result.dtype, layer.geometry, **neighbours | names)
    sources = tuple(ir.val("s", result.dtype, ir.Shape([shape[0], n, *shape[2:]])) for n in fusion.shares if n)
    addend = (
        ir.val("a", result.dtype, ir.Shape([*result.shape[:2], *[1] * len(shape[2:])])) if fusion.broadcasts else result
    )
    return Case(
        module, Region(layer, fusion, sources, fusion.before, fusion.last and addend, result, slopes), shape, dtype
    )


def _neighbours(rng, inputs, unit):
    adds = rng.random() < 0.5
    return {
        "second_inputs": rng.choice([0, *range(unit, inputs, unit)]) if unit and rng.random() < 0.5 else 0,
        "before": rng.choice(ACTIVATIONS) if inputs % 8 == 0 and rng.random() < 0.4 else None,
        "after": rng.choice(ACTIVATIONS),
        "last": rng.choice(ACTIVATIONS) if adds else None,
        "broadcasts": adds and rng.random() < 0.3,
        "gives_moments": rng.random() < 0.6,
    }


def any_layer(seed, precision="fp16"):
    rng = random.Random(seed)
    rank, is_depthwise, is_transposed = rng.choice([2, 3, 3]), seed % 3 == 0, seed % 4 == 0
    inputs = rng.choice([2, 3, 8, 12, 24, 64] + [1] * (not is_depthwise))
    outputs = inputs if is_depthwise else rng.choice([1, 5, 8, 40, 136])
    choices = [5, 6, 9], [1] if seed % 10 == 1 else [1, 2, 3, 3, 5], [1, 1, 2, 3], [1] if is_transposed else [1, 1, 2]
    sizes, kernel, stride, dilation = ([rng.choice(values) for _ in range(rank)] for values in choices)
    padding = [d * (k // 2) - rng.randint(0, k // 4) for k, d in zip(kernel, dilation, strict=True)]
    extra = {"output_padding": [rng.randrange(step) for step in stride]} if is_transposed else {"dilation": dilation}
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    module = kind(inputs, outputs, kernel, stride, padding, groups=inputs**is_depthwise, bias=seed % 5 > 0, **extra)
    neighbours = _neighbours(rng, inputs, 0 if is_depthwise else 4)
    if is_depthwise or max(kernel) > 1 or neighbours["second_inputs"] % 8:
        neighbours["before"] = None
    return case_of(module, [2, inputs, *sizes], precision, **neighbours)


def dense_layer(seed, precision="fp16"):
    """For Hopper's kernels. Every other one is large, and narrow enough to keep its weights in shared memory."""
    rng = random.Random(seed)
    if seed % 2:
        inputs, outputs = rng.choice([16, 32, 48, 64, 96]), rng.choice([3, 8, 16, 24, 32, 48])
        module, sizes = nn.Conv3d(inputs, outputs, 3, padding=1), [rng.choice([47, 56, 70]) for _ in range(3)]
    else:
        rank, inputs, outputs = rng.choice([2, 3, 3]), rng.choice([16, 48, 64, 160]), rng.choice([5, 32, 72, 96, 256])
        kernel = [3, *(rng.choice([1, 2, 3, 3, 5]) for _ in range(rank - 1))][::-1]
        sizes = [rng.choice([5, 8, 17, 35]) for _ in range(rank)]
        if seed % 6 == 0:
            module = getattr(nn, f"ConvTranspose{rank}d")(inputs, outputs, rng.choice([3, 4]), 2, 1, rng.randrange(2))
        else:
            dilation = [rng.choice([1, 1, 2]) for _ in range(rank)]
            padding = [d * (k // 2) - rng.randint(0, k // 4) for k, d in zip(kernel, dilation, strict=True)]
            module = getattr(nn, f"Conv{rank}d")(inputs, outputs, kernel, 1, padding, dilation)
    neighbours = _neighbours(rng, inputs, 16)
    return case_of(module, [seed % 3 + 1, inputs, *sizes], precision, **neighbours)


def assert_computes(case, variant, run, shape=None):
    """Each voxel is checked, since a wrong border would vanish in a norm. `run` takes a node and its inputs."""
    if shape not in (None, case.shape):  # as for a range, in which some channels may not be aligned
        geometry = replace(variant.fusion.geometry, has_aligned_channels=False)
        variant = replace(variant, fusion=replace(variant.fusion, geometry=geometry))
    fusion, nodes = variant.fusion, alone(case.region, variant, shape or case.shape)
    made = {value for each in nodes for value in each.outputs}
    given = [value for each in nodes for value in each.inputs if value not in made]
    values = {value: torch.randn(*value.shape, device=DEVICE).to(case.dtype).float() for value in given}
    operands = [values[value].double() for value in given]
    for each in nodes:
        values |= zip(each.outputs, run(each, *(values[value] for value in each.inputs)), strict=True)
    actual, moments = (values[value].double() for value in nodes[-1].outputs)

    count, (before, after, last) = len(case.region.sources), case.region.slopes
    source = torch.cat(operands[:count], 1)
    if fusion.before:
        source = activated(scaled(source, *operands[count : count + 2]), fusion.before, before).to(case.dtype).double()
    expected = activated(case.module.to(DEVICE).double()(source), fusion.after, after)
    expected = activated(expected + operands[-1], fusion.last, last) if fusion.last else expected
    step = torch.finfo(case.dtype).eps
    torch.testing.assert_close(actual, expected, rtol=2 * step, atol=3 * step, msg=lambda text: f"{variant}: {text}")
    if fusion.gives_moments:
        wanted = torch.stack([actual.flatten(2).sum(2), actual.flatten(2).square().sum(2)], -1)
        torch.testing.assert_close(moments.sum(1), wanted, rtol=1e-5, atol=1e-5 * float(wanted.abs().max()))


def stem_layer(seed, precision="fp16"):
    rng = random.Random(seed)
    rank, inputs, outputs = rng.choice([2, 3]), rng.choice([1, 1, 2, 3, 4]), rng.choice([2, 4, 24, 32, 48, 64, 136])
    taps = [1, 2, 3, 3, 4, 7] if inputs == 1 or rank == 2 else [1, 3]
    sizes, kernel, stride = ([rng.choice(values) for _ in range(rank)] for values in ([9, 16, 37], taps, [1, 1, 2]))
    dilation = [rng.choice([1, 1, 2]), *[1] * (rank - 1)]
    padding = [d * (k // 2) - rng.randint(0, k // 4) for k, d in zip(kernel, dilation, strict=True)]
    module = getattr(nn, f"Conv{rank}d")(inputs, outputs, kernel, stride, padding, dilation, bias=seed % 5 > 0)
    return case_of(module, [2, inputs, *sizes], precision, **_neighbours(rng, inputs, 0))


def depthwise_layer(seed, precision="fp16"):
    rng = random.Random(seed)
    rank, width = rng.choice([2, 3]), rng.choice([8, 24, 96, 128])
    choices = [5, 14, 19, 30], [1, 2, 3, 3, 5, 7], [1, 1, 2]
    sizes, kernel, stride = ([rng.choice(values) for _ in range(rank)] for values in choices)
    padding = [k // 2 - rng.randint(0, k // 4) for k in kernel]
    module = getattr(nn, f"Conv{rank}d")(width, width, kernel, stride, padding, groups=width, bias=seed % 5 > 0)
    return case_of(module, [2, width, *sizes], precision, after=rng.choice(ACTIVATIONS), gives_moments=seed % 3 > 0)


def swappable_layer(seed, precision="fp16"):
    """Large enough for boxes of eight squares."""
    rng = random.Random(seed)
    sizes = [rng.choice([61, 64]) for _ in range(3)] if seed % 3 else [rng.choice([509, 512]) for _ in range(2)]
    module = getattr(nn, f"Conv{len(sizes)}d")(inputs := rng.choice([16, 64]), 64 * (1 + seed % 2), 3, padding=1)
    return case_of(module, [2, inputs, *sizes], precision, **_neighbours(rng, inputs, 16))


def narrow_transposed_layer(seed, precision="fp16"):
    rng, rank = random.Random(seed), 2 + seed % 2
    inputs, outputs, (kernel, padding) = (
        rng.choice([16, 64]),
        rng.choice([2, 8, 13]),
        rng.choice([(3, 1), (4, 1), (4, 2)]),
    )
    module = getattr(nn, f"ConvTranspose{rank}d")(inputs, outputs, kernel, 2, padding, rng.randrange(2))
    sizes = [rng.choice([5, 17, 35]) for _ in range(rank)]
    return case_of(module, [2, inputs, *sizes], precision, **_neighbours(rng, inputs, 16))
