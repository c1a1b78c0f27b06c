"""Which attention gets a kernel, where that reads its tensors, and what it computes in Triton's interpreter."""

import math
import sys
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from monai_trt.errors import RunError
from monai_trt.graph.rewrites import constants
from monai_trt.graph.torch_operator import is_step
from monai_trt.kernels import triton_compiler
from monai_trt.kernels.attention import matcher
from monai_trt.kernels.attention.ways import Library
from monai_trt.kernels.nodes import Code, kernel_of
from monai_trt.kernels.partition import groups
from monai_trt.kernels.partition.cutting import cut_at_kernels
from monai_trt.runtime.cuda import chain
from tests.helpers import DEVICE, THREADS, Net, check, output_of, rand, start_python
from tests.kernels.attentions import CASES, Packed, Picks, assert_computes, fused, interpret, kernels_in, lift_limits
from tests.kernels.cases import LOG, graph_of
from tests.kernels.imitation import launch_of, uncompiled, use_the_interpreter
from tests.kernels.test_partition import built

pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt.timer import GpuLayerTimer
from monai_trt.backends.tensorrt.workarounds import for_tensorrt

ON_A_CPU = [name for name in CASES if name != "long"]  # the interpreter has no bf16


@pytest.fixture(autouse=True)
def _small_attention(monkeypatch):
    lift_limits(monkeypatch)


@cache
def exported(name):
    case = CASES[name]
    return (model := case.network()), graph_of(model, rand(*case.shape), **case.ranges())


def placed(graph, timer=None):
    with uncompiled():
        return fused(graph, timer or Picks())


def flash_in(model):
    return next(node for node in model.graph if node.op_type == "flash")


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_reads_the_projection_and_merges_the_heads(name):
    case, model = CASES[name], placed(exported(name)[1])
    assert kernels_in(model) == case.kernels
    assert not {"Attention", "Einsum", "Softmax", "ReduceMax"} & {node.op_type for node in model.graph}
    if "flash" in case.kernels and case.packed:
        node = flash_in(model)
        assert sum(value.producer().op_type in ("Add", "MatMul") for value in node.inputs[:3]) == case.packed
        assert [reader.op_type for reader in node.successors()] == ["MatMul"]


def interpret_cases():
    lift_limits(pytest.MonkeyPatch())
    for index, name in enumerate(ON_A_CPU):
        model, conditions = torch.load(f"{index}.pt", map_location="cpu", weights_only=False)
        graph = SimpleNamespace(model=ir.load(f"{index}.onnx"), conditions=conditions)
        placed(graph, timer := Picks())
        ours = [way for way in timer.offered if not isinstance(way, Library)]
        for way in (ours[index % len(ours)], *timer.offered[len(ours) :][:1]):
            print(name, way, file=sys.stderr)
            with uncompiled():
                assert_computes(model, graph, way, CASES[name].inputs(), interpret)
    print("all agree")


def test_the_kernels_compute_the_network(monkeypatch, tmp_path):
    for index, (model, graph) in enumerate(map(exported, ON_A_CPU)):
        torch.save((model, graph.conditions), tmp_path / f"{index}.pt")
        ir.save(graph.model, tmp_path / f"{index}.onnx")
    use_the_interpreter(monkeypatch)
    code = "from tests.kernels import test_attention; test_attention.interpret_cases()"
    assert output_of(start_python(code, cwd=tmp_path)) == "all agree"


@pytest.mark.parametrize("name", ["padded", "rotated", "SAM's windows"])
def test_the_rest_builds(name):
    graph = exported(name)[1]
    assert built(graph, placed(graph)).startswith(chain.MAGIC)


@pytest.mark.parametrize("name", ["lowest", "windows", "SAM's grid", "long"])
def test_a_kernel_compiles(name):
    placed(graph := exported(name)[1], timer := Picks())
    nodes = filter(kernel_of, fused(graph, Picks(way=timer.offered[-1])).graph)
    assert {kernel_of(node).code().cubin[:4] for node in nodes} == {b"\x7fELF"}


def test_equal_masks_are_stored_once_even_if_they_were_too_large_to_fold(monkeypatch):
    monkeypatch.setattr(constants, "MAX_GROWTH_BYTES", 0)
    case = CASES["windows"]
    graph = graph_of(case.network(), rand(*case.shape))
    assert "Where" in [node.op_type for node in graph.model.graph]
    *_, table, slices = flash_in(placed(graph)).inputs
    assert table.shape == (4, 75, 80) and slices.const_value.numpy().tolist() == [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize(("name", "ways"), [("plain", 6), ("filled", 4), ("SAM's windows", 3), ("long", 8)])
def test_each_way_is_timed_on_a_plan_of_its_own(monkeypatch, name, ways):
    def seconds(self, build, inputs):
        plans.append(build())
        assert all(value.shape.is_static() for value in inputs)
        return 1.0

    plans = []
    monkeypatch.setattr(GpuLayerTimer, "_seconds", seconds)
    monkeypatch.setattr(GpuLayerTimer, "_units", [1e-12, 1e-9])
    monkeypatch.setattr(triton_compiler, "compiled", lambda *_: lambda: Code(b"code"))
    fused(exported(name)[1], GpuLayerTimer(DEVICE, "fp16", {}, THREADS, LOG))
    assert len(set(plans)) == ways


def test_keys_are_aligned_for_attention_that_tensorrt_keeps():
    graph = exported("windows")[1]
    model = for_tensorrt(graph.model.clone())
    assert [node.outputs[0].shape[-1] for node in model.graph if node.op_type == "Softmax"] == [80]
    assert built(replace(graph, model=graph.model.clone()), None)


@dataclass
class Clock(Picks):
    theirs: float = math.inf
    library: float = math.inf
    copy: float = 0

    def kernels(self, key, make):
        return self.library if isinstance(key[0], Library) else 1.0

    def backend(self, node):
        return self.theirs

    def floor(self, operations, elements):
        return self.copy


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ({"theirs": 1.1}, "flash"),
        ({"theirs": 1.0}, None),  # by the cuts
        ({"theirs": 0.9, "copy": 0.2}, None),  # the fusions that its cuts end cost as much as the backend's copies
        ({"library": 0.9}, "fused_attention"),
        ({"library": 0.99}, "flash"),
        ({"library": 0.9, "theirs": 0.5}, None),
    ],
)
def test_the_race_counts_cuts_and_copies(times, winner):
    model = placed(exported("plain")[1], Clock(**times))
    assert (model and kernels_in(model)[0]) == winner


def test_small_attention_gets_a_kernel_only_between_kernels(monkeypatch):
    monkeypatch.setattr(matcher, "LEAST_SCORES", math.inf)
    monkeypatch.setattr(matcher, "LEAST_BETWEEN_KERNELS", 0)
    graph = graph_of(Packed(64), rand(2, 69, 16))
    assert placed(graph) is None
    monkeypatch.setattr(groups, "LEAST_OF_A_GROUP", 0)
    model = placed(graph)
    assert kernels_in(model) == ("flash",) and all(map(kernel_of, cut_at_kernels(model)))


def returned_weights(self, x, q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.amax(-1, keepdim=True)


@pytest.mark.parametrize(
    "attend",
    [
        returned_weights,
        lambda self, x, q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda self, x, q, k, v: (q @ k.mT).softmax(-1).mT @ v,
        lambda self, x, q, k, v: (q @ k[:1].mT).softmax(-1) @ v,
        lambda self, x, q, k, v: ((q @ k.mT + x[:, None, :, :]) / 2).softmax(-1) @ v,
        lambda self, x, q, k, v: (q @ k.mT).masked_fill(x[:, None] > 0, -1.0).softmax(-1) @ v,
        lambda self, x, q, k, v: scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True),
        lambda self, x, q, k, v: scaled_dot_product_attention(q[..., :8], k[..., :8], v),
    ],
    ids=["weights", "axis", "transposed", "shared keys", "scaled bias", "finite filling", "groups", "wider values"],
)
def test_what_only_resembles_it_stays_in_tensorrt(attend):
    assert placed(graph_of(Packed(16, attend), rand(2, 16, 16))) is None


@pytest.mark.parametrize("shapes", [[(2, 80, 384)] * 2 + [(2, 69, 384)], [(2, 100, 384)] * 3, [(2, 69, 385)] * 3])
def test_a_launch_refuses_shapes_that_its_code_cannot_take(shapes):
    with pytest.raises(RunError, match="cannot take the shapes"):
        launch_of(flash_in(placed(exported("plain")[1])), shapes)


@pytest.mark.parametrize("rank", [2, 3, 5])
def test_attention_with_other_than_four_axes_runs_in_the_engine(hook, rank):
    def forward(self, x):
        return scaled_dot_product_attention(self.linear(x), x, x, x[..., :1] > x.mT[..., :1, :])

    x = rand(*(2, 1, 3, 6, 4)[-rank:])
    nodes = graph_of(Net(forward), x).model.graph
    assert not any(map(is_step, nodes))
    assert {node.outputs[0].dtype for node in nodes if node.op_type in ("Attention", "Softmax")} == {
        ir.DataType.FLOAT16
    }
    check(hook(Net(forward)), x)
