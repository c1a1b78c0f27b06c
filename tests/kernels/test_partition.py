"""The graphs around our kernels, and their builds."""

import logging
import sys
from collections import Counter
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import onnx_ir as ir
import pytest
import torch
from torch import nn

from tests.graph.rewrites.cases import run
from tests.helpers import DEVICE, THREADS, assert_same, output_of, rand, start_python
from tests.kernels.cases import (  # noqa: F401
    CASES,
    LOG,
    RANGED,
    VOLUME,
    Activations,
    Lottery,
    as_tuple,
    case,
    conv,
    graph_of,
    grown,
    lift_limits,
    range_around,
    refuse_formats,
    small_kernels,
)
from tests.kernels.imitation import imitated, uncompiled, use_the_interpreter

pytest.importorskip("triton")
pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt.build import build_engine
from monai_trt.backends.tensorrt.steps import build_steps
from monai_trt.diagnostics.trial import network_for_kernels
from monai_trt.graph.precision import matmuls_and_convs
from monai_trt.kernels.nodes import kernel_of
from monai_trt.kernels.partition import with_kernels
from monai_trt.kernels.partition.cutting import cut_at_kernels
from monai_trt.kernels.partition.layout import is_channels_last, with_transposed_edges
from monai_trt.reporting import Log
from monai_trt.runtime.cuda import chain
from monai_trt.runtime.cuda.launch import kernel_names


def fused(graph, on_hopper=False, seed=None):
    with uncompiled():
        return with_kernels(graph.model, graph.conditions.profiles, on_hopper, Lottery(seed), LOG)


def kernels_in(model):
    """A stem counts as dense."""
    functions = (node.op_type for node in model.graph if kernel_of(node) and node.op_type != "finish")
    return Counter(function.replace("stem", "dense") for function in functions)


def built(graph, model, precision="fp16"):
    def build(part, ranges):
        return build_engine(part, precision, ranges, {}, LOG)

    with patch("monai_trt.runtime.cuda.launch.serialised", lambda node: b"kernel"):  # they have no code
        return build_steps(graph.model, model, graph.conditions.profiles, build, THREADS, LOG)


@cache
def exported(name):
    """A case and its graph, which two tests share, since the export takes most of their time."""
    torch.manual_seed(list(CASES).index(name))
    model, x, kernels = case(name)
    ranges = {"input_profiles": range_around(model, x)} if name in RANGED else {"dynamic_batchsize": [1, 2, 4]}
    return model, x, kernels, graph_of(model, x, **ranges)


def imitate_networks():
    lift_limits(pytest.MonkeyPatch())
    for seed, name in enumerate(CASES):
        torch.manual_seed(seed)
        model, x, conditions = torch.load(f"{name}.pt", map_location="cpu", weights_only=False)
        graph = SimpleNamespace(model=ir.load(f"{name}.onnx"), conditions=conditions)
        x = grown(x, 3, 1, 2 if name in RANGED else 1, 1).to(x.dtype)
        print(name, file=sys.stderr)
        expected = as_tuple(model(x))
        assert_same(imitated(fused(graph, seed=seed), x)[: len(expected)], expected, 5e-3)  # the rest is for guards
    print("all agree")


def test_the_links_compute_the_network(monkeypatch, tmp_path):
    for name in CASES:
        model, x, _, graph = exported(name)
        torch.save((model, x, graph.conditions), tmp_path / f"{name}.pt")
        ir.save(graph.model, tmp_path / f"{name}.onnx")
    use_the_interpreter(monkeypatch)
    code = "from tests.kernels import test_partition as p, test_stages as s; p.imitate_networks(); s.imitate_stages()"
    assert output_of(start_python(code, cwd=tmp_path)) == "all agree"


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_take_in_their_neighbours_and_the_rest_builds(name):
    *_, kernels, graph = exported(name)
    model = fused(graph, on_hopper=True)
    assert kernels_in(model) == kernels
    assert built(graph, model).startswith(chain.MAGIC)


def test_under_autocast_the_last_kernel_writes_the_output_itself():
    with torch.autocast(DEVICE.type, torch.float16):
        graph = graph_of(nn.Sequential(conv(), conv(16, 5)), rand(*VOLUME))
    assert [link.op_type for link in cut_at_kernels(fused(graph))].count("conversion") == 1


def test_kernels_follow_each_other_with_no_engine_between():
    first, *inner, last = cut_at_kernels(fused(graph_of(*case("activations")[:2])))
    assert first.op_type == last.op_type == "conversion" and all(map(kernel_of, inner))


@pytest.mark.parametrize("name", ["unfused", "mixed"])
def test_bf16_gets_kernels_too(name):
    model, x, kernels = case(name)
    model = fused(graph := graph_of(model, x, "bf16"), on_hopper=True)
    assert kernels_in(model) == kernels
    assert built(graph, model, "bf16").startswith(chain.MAGIC)


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (lambda: nn.ConvTranspose3d(16, 16, 3, groups=2), VOLUME, {}),
        (lambda: nn.Conv1d(16, 16, 3), VOLUME[:3], {}),
        (lambda: nn.ConvTranspose3d(16, 16, 3, dilation=2), VOLUME, {}),
        (conv, (2**16, 16, 1, 1, 1), {}),
        (lambda: nn.InstanceNorm2d(3), (2, 3, 5, 5), {}),
        (Activations, VOLUME, {"precision": "tf32"}),
        (conv, VOLUME, {"input_profiles": [{"input": [VOLUME, VOLUME, (2, 16, 2048, 1024, 1024)]}]}),
    ],
)
def test_what_the_kernels_cannot_do_stays_in_tensorrt(make, shape, options):
    assert fused(graph_of(make(), rand(*shape), **options)) is None


def test_the_products_that_stay_in_tensorrt_sum_in_fp32():
    graph, parts = graph_of(nn.Sequential(conv(groups=2), nn.Linear(7, 8)), rand(*VOLUME)), []
    build_steps(graph.model, None, (), lambda part, ranges: parts.append(part), THREADS, LOG)
    assert [node.outputs[0].dtype.name for node in matmuls_and_convs(parts[0].graph)] == ["FLOAT", "FLOAT"]


def test_without_triton_attention_stays_in_tensorrt(monkeypatch, caplog):
    graph = graph_of(*case("attention")[:2])
    monkeypatch.setitem(sys.modules, "triton", None)
    with caplog.at_level(logging.WARNING, "monai_trt"):
        assert built(graph, with_kernels(graph.model, (), False, Lottery(), Log(None, "net")))
    assert "Triton cannot be used" in caplog.text


def test_a_step_whose_formats_are_refused_transposes_its_images_itself(monkeypatch):
    graph = graph_of(nn.Sequential(conv(), nn.MaxPool3d(5, 2), conv()), rand(*VOLUME), dynamic_batchsize=[1, 2, 4])
    (step,) = (link for link in cut_at_kernels(fused(graph)) if isinstance(link, ir.Model))
    (source,), (result,), x = step.graph.inputs, step.graph.outputs, torch.randn(3, *VOLUME[1:]).half()
    stored = run(with_transposed_edges(step), {source.name: x.movedim(1, -1).reshape(x.shape).numpy()})[result.name]
    expected = nn.functional.max_pool3d(x.float(), 5, 2)
    assert torch.equal(torch.tensor(stored).float(), expected.movedim(1, -1).reshape(expected.shape))
    refuse_formats(monkeypatch)
    graph = graph_of(*case("grouped")[:2], dynamic_batchsize=[1, 2, 4])  # whose steps have edited values at their edges
    assert built(graph, fused(graph, on_hopper=True, seed=0)).startswith(chain.MAGIC)


def test_the_network_that_doctor_tries_has_kernels_of_both_compilers_and_engines_between():
    graph = graph_of(network_for_kernels(), rand(1, 1, 8, 8, 8))
    model = with_kernels(graph.model, (), False, Lottery(), LOG)
    plan = build_steps(graph.model, model, (), lambda *_: b"engine", THREADS, LOG)
    assert {"dense", "depthwise", "normalise"} <= set(kernel_names(plan)) and plan.count(b"engine") >= 1
    assert kernel_names(b"engine") == []


class AlmostExcited(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.stem, self.first, self.second = (nn.Conv2d(8, 8, 1) for _ in range(3))
        self.padded, self.function = nn.Conv2d(8, 8, 1, stride=3, padding=1), forward

    def gate(self, means, first=None):
        return self.second((first or self.first)(means).relu()).sigmoid()

    def forward(self, x):
        return self.function(self, self.stem(x), (2, 3))


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (lambda self, x, axes: x * self.gate(x.mean(axes, True)), 1),
        (lambda self, x, axes: x * self.gate(x.amax(axes, True)), 0),
        (lambda self, x, axes: x * self.gate(x.mean(3, True)), 0),
        (lambda self, x, axes: x + self.gate(x.mean(axes, True)), 0),
        (lambda self, x, axes: x.tanh() * self.gate(x.mean(axes, True)), 0),
        (lambda self, x, axes: x * self.gate(x.mean(axes, True), self.padded), 0),
        (lambda self, x, axes: x * self.gate(x.mean(axes, True)).reshape(8, 1, 8, 1), 0),
        (lambda self, x, axes: x * (gate := self.gate(x.mean(axes, True))) + gate, 0),
    ],
    ids=["it is one", "maximum", "one axis", "sum", "another image", "padding", "by rows", "read again"],
)
def test_what_only_resembles_an_excitation_is_left(forward, count):
    assert kernels_in(fused(graph_of(AlmostExcited(forward), rand(8, 8, 8, 8))))["excitation"] == count


def test_a_grid_of_tokens_crosses_a_cut_as_it_lies():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.conv = nn.LayerNorm(8), nn.Conv2d(8, 8, 1)

        def forward(self, x):
            tokens = x.half().tanh()
            return self.conv(self.norm(tokens.float()).movedim(3, 1)).movedim(1, 3) + tokens

    last = cut_at_kernels(fused(graph_of(Block(), rand(2, 8, 8, 8))))[-1]
    assert sorted(map(is_channels_last, last.graph.inputs)) == [False, True]
