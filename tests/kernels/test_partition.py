"""The graphs around our kernels, with PyTorch in the kernels' place, and their builds."""

import inspect
import json
import logging
import sys
from collections import Counter
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.graph.rewrites.cases import run
from tests.graphs import export
from tests.helpers import DEVICE, assert_same, rand
from tests.kernels.cases import CASES, VOLUME, Activations, as_tuple, case, conv, group_norm, small_kernels  # noqa: F401
from tests.networks import Attentive

pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt.build import build_engine
from monai_trt.backends.tensorrt.steps import build_steps
from monai_trt.kernels import nvrtc
from monai_trt.kernels.attention import settings as attention
from monai_trt.kernels.convolution.settings import tiling
from monai_trt.kernels.nodes import kernel_of
from monai_trt.kernels.partition import with_kernels
from monai_trt.kernels.partition.cutting import cut_at_kernels
from monai_trt.runtime.cuda import chain, launch
from monai_trt.runtime.cuda.arena import Buffer, arrange
from monai_trt.runtime.packing import unpack

LOG = logging.getLogger("monai_trt")


def graph_of(model, x, precision="fp16", **args):
    (name,) = inspect.signature(model.forward).parameters
    return export(model, {name: x}, precision, **args)[0]


def built(graph, precision="fp16"):
    profiles = graph.conditions.profiles
    return build_steps(graph.model, profiles, lambda part, ranges: build_engine(part, precision, ranges, {}, LOG), LOG)


def kernels_in(plan):
    steps = [step.removeprefix(launch.MAGIC) for step in unpack(plan.removeprefix(chain.MAGIC))[1:]]
    return Counter(json.loads(unpack(step)[0])["function"] for step in steps if step[1:4] != b"trt")


def moments_of(image, result):
    """All in the first part."""
    parts, channels = result.shape[1:3]
    values = image.movedim(1, -1).reshape(len(image), -1, channels).double()
    moments = torch.zeros(len(image), parts, channels, 2)
    moments[:, :1] = torch.stack([values.sum(1), values.square().sum(1)], -1)[:, None]
    return moments


def scaled(image, scale, shift):
    values = image.movedim(1, -1)
    voxels = values.reshape(len(image), -1, scale.shape[1])
    return (voxels * scale[:, None] + shift[:, None]).reshape(values.shape).movedim(-1, 1)


def imitate(node, *inputs):
    """What a kernel is meant to compute from its settings and weights."""
    kernel = kernel_of(node)
    if node.op_type == "attend":
        return [nn.functional.scaled_dot_product_attention(*inputs, scale=2.0)]
    macros = json.loads(kernel.cubin)
    if node.op_type == "moments":
        return [moments_of(inputs[0], node.outputs[0])]
    if node.op_type == "affine":
        gamma, beta = torch.tensor(np.frombuffer(kernel.weights, np.float32)).view(2, -1)
        sums = inputs[0].sum(1).unflatten(1, (-1, macros["MEMBERS"])).sum(2).repeat_interleave(macros["MEMBERS"], 1)
        mean, square = (sums / macros["COUNT"]).unbind(-1)
        scale = gamma * (square - mean**2 + macros["EPSILON"]).rsqrt()
        return [scale, beta - mean * scale]
    remaining = iter(inputs)
    source, scale, shift, addend, *others = (next(remaining) if present else None for present in kernel.given)
    activate = nn.SiLU() if macros["SILU"] else nn.LeakyReLU(macros["SLOPE"])
    if node.op_type == "normalise":
        addend = scaled(addend, *others) if macros["SCALES_ADDEND"] else addend if macros["ADDS"] else 0
        batch, channels, *sizes = len(source), *node.outputs[0].shape[1:]
        result = scaled(source, scale, shift).movedim(1, -1).reshape(batch, *sizes, channels).movedim(-1, 1)
        return [activate(result) + addend if macros["ADDS_LAST"] else activate(result + addend)]
    source = activate(scaled(source, scale, shift)) if macros["NORMALISES"] else source
    outputs, tile = macros["OUTPUTS"], macros["TILE"]
    weight = torch.tensor(np.frombuffer(kernel.weights[: -4 * outputs], np.float16)).float()
    weight = weight.view(outputs // tile, 3, 3, -1, 3, tile, 8).permute(0, 5, 3, 6, 4, 1, 2)
    bias = torch.tensor(np.frombuffer(kernel.weights[-4 * outputs :], np.float32))
    result = nn.functional.conv3d(source, weight.reshape(outputs, -1, 3, 3, 3), bias, padding=1)
    result += addend if macros["ADDS"] else 0
    return [result, moments_of(result, node.outputs[1])]


def widen_bf16(graph):
    """NumPy does not have it."""
    for value in ir.convenience.create_value_mapping(graph).values():
        if value.dtype == ir.DataType.BFLOAT16:
            value.type = ir.TensorType(ir.DataType.FLOAT)
            if (node := value.producer()) and node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)


def imitated(graph, inputs):
    """The graph's outputs, from its links. A kernel's settings take the place of its code."""
    with patch.object(nvrtc, "compiled", as_json):
        links = cut_at_kernels(with_kernels(graph.model, LOG))
    values = {value.name: x.numpy(force=True) for value, x in zip(graph.model.graph.inputs, inputs, strict=True)}
    for link in links:
        if isinstance(link, ir.Model):
            widen_bf16(link.graph)
            values |= run(link, {value.name: values[value.name] for value in link.graph.inputs})
        else:
            results = imitate(link, *(torch.tensor(values[value.name]).float() for value in link.inputs))
            for value, result in zip(link.outputs, results, strict=True):
                values[value.name] = result.numpy().astype(value.dtype.numpy())
    return tuple(torch.tensor(values[value.name], device=DEVICE) for value in graph.model.graph.outputs)


def as_json(function, **macros):
    return json.dumps(macros)


@pytest.mark.parametrize("name", CASES)
def test_the_links_compute_the_network_and_build(name):
    model, x, kernels = case(name)
    graph = graph_of(model, x, dynamic_batchsize=[1, 2, 4])
    assert kernels_in(built(graph)) == kernels

    x = rand(3, *x.shape[1:], dtype=x.dtype)
    assert_same(imitated(graph, [x]), as_tuple(model(x)), 5e-3)


def test_kernels_follow_each_other_with_no_engine_between():
    links = cut_at_kernels(with_kernels(graph_of(*case("activations")[:2]).model, LOG))
    assert [isinstance(link, ir.Model) for link in links] == [True, *[False] * 11, True]


def test_a_norm_reads_a_narrow_convolution_as_it_is():
    fused = with_kernels(graph_of(*case("narrow")[:2]).model, LOG)
    assert {node.inputs[0].producer().op_type for node in fused.graph if node.op_type == "normalise"} == {"Conv"}


@pytest.mark.parametrize(("inputs", "outputs"), [(32, 32), (48, 48), (64, 64), (96, 48)])
def test_the_compiler_lets_the_products_overlap(inputs, outputs, monkeypatch):
    """Else it says so in its log, and the kernel takes half as long again."""
    binding, logs = pytest.importorskip("cuda.bindings.nvrtc"), []
    destroy = binding.nvrtcDestroyProgram

    def keep_log(program):
        logs.append(bytearray(binding.nvrtcGetProgramLogSize(program)[1]))
        binding.nvrtcGetProgramLog(program, logs[-1])
        return destroy(program)

    monkeypatch.setattr(binding, "nvrtcDestroyProgram", keep_log)
    monkeypatch.setattr(nvrtc, "_OPTIONS", [*nvrtc._OPTIONS, b"--ptxas-options=-v"])
    nvrtc.compiled.cache_clear()
    model = nn.Sequential(conv(16, inputs), group_norm(inputs), nn.SiLU(), conv(inputs, outputs), group_norm(outputs))
    with_kernels(graph_of(model, rand(1, 16, 24, 24, 24)).model, LOG)
    log = b"".join(logs)
    assert b"'convolution'" in log and b"serialized" not in log


def test_bf16_gets_kernels_too():
    model, x, kernels = case("unfused")
    assert kernels_in(built(graph_of(model, x, "bf16"), "bf16")) == kernels


@pytest.mark.parametrize("inputs", range(16, 129, 16))
def test_every_convolution_fits_into_shared_memory(inputs):
    for outputs in (8, 24, 40, *range(16, 129, 16)):
        tile, _, size = tiling(inputs, outputs)
        assert outputs % tile == 0 and size <= 227 * 1024


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (lambda: Attentive(is_causal=True), (2, 8, 4, 4, 8), {}),
        (lambda: Attentive(attn_mask=torch.eye(128)), (2, 8, 4, 4, 8), {}),
        (lambda: Attentive(head=16), (2, 8, 4, 4, 8), {}),
        (Attentive, (2, 8, 4, 4, 7), {}),
        (Attentive, (2, 8, 4, 4, 8), {"precision": "bf16"}),
        (lambda: conv(stride=2), VOLUME, {}),
        (lambda: conv(dilation=2), VOLUME, {}),
        (lambda: conv(groups=2), VOLUME, {}),
        (lambda: conv(padding_mode="reflect"), VOLUME, {}),
        (lambda: conv(16, 20), VOLUME, {}),
        (lambda: conv(24, 16), (2, 24, 4, 4, 4), {}),
        (lambda: nn.Conv2d(16, 16, 3, padding=1), VOLUME[:4], {}),
        (lambda: nn.InstanceNorm2d(3), (2, 3, 5, 5), {}),
        (Activations, VOLUME, {"precision": "tf32"}),
        (Activations, VOLUME, {"input_profiles": [{"input": [(2, 16, 2, 9, 7), VOLUME, (2, 16, 9, 9, 7)]}]}),
    ],
)
def test_what_the_kernels_cannot_do_stays_in_tensorrt(make, shape, options):
    assert with_kernels(graph_of(make(), rand(*shape), **options).model, LOG) is None


@pytest.mark.parametrize(("name", "compiler"), [("sums", "cuda.bindings"), ("attention", "triton")])
def test_without_a_compiler_the_plan_is_one_engine(name, compiler, monkeypatch, caplog):
    graph = graph_of(*case(name)[:2])
    nvrtc.compiled.cache_clear()
    attention.compiled.cache_clear()
    monkeypatch.setitem(sys.modules, compiler, None)
    with caplog.at_level(logging.INFO, "monai_trt"):
        assert built(graph)[1:4] == b"trt"
    assert "cannot be used" in caplog.text


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 6), st.integers(0, 3)), max_size=12))
def test_buffers_that_are_in_use_together_never_overlap(items):
    buffers = [Buffer(size, first, first + steps) for size, first, steps in items]
    offsets, total = arrange(buffers)
    for step in range(10):
        used = np.zeros(total, int)
        for buffer, offset in zip(buffers, offsets, strict=True):
            assert offset % 256 == 0 and offset + buffer.size <= total
            used[offset : offset + buffer.size] += buffer.first <= step <= buffer.last
        assert used.max(initial=0) <= 1


def test_buffers_in_a_row_share_memory():
    assert arrange([Buffer(1024, step, step + 1) for step in range(9)])[1] == 2048
