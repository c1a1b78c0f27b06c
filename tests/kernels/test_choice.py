import math
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from tests.helpers import DEVICE, THREADS, check, needs_gpu, rand, unhooked, warnings_in
from tests.kernels.cases import LOG, VOLUME, Lottery, conv, graph_of, lift_limits
from tests.kernels.imitation import uncompiled

pytest.importorskip("triton")
pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt.timer import GpuLayerTimer
from monai_trt.builder.agreement import relative_error
from monai_trt.errors import BuildError, RunError
from monai_trt.graph.precision import matmuls_and_convs
from monai_trt.kernels.nodes import kernel_of
from monai_trt.kernels.partition import with_kernels
from monai_trt.reporting import Log


@dataclass
class Clock(Lottery):
    """Gives the times that it is told, and notes which kernels it was asked for."""

    theirs: float = 0
    ours: tuple[float, ...] = ()
    cudnn: float = math.inf
    asked: list = field(default_factory=list)

    def backend(self, node):
        return self.theirs

    def kernels(self, key, make):
        if make()[0].op_type == "cudnn":
            return self.cudnn
        self.asked.append(kernel_of(make()[0]).code())
        return self.ours[len(self.asked) - 1]


@pytest.mark.parametrize(
    ("theirs", "ours", "winner"),
    [(0.1, (0.09, 0.05), 1), (0.1, (0.2, 0.3), None), (0.1, (math.inf,) * 2, None), (0, (1e-3,), 0)],
)
def test_the_fastest_is_chosen_and_equal_layers_are_timed_once(theirs, ours, winner, monkeypatch):
    lift_limits(monkeypatch)
    graph, clock = graph_of(nn.Sequential(conv(), conv()), rand(*VOLUME)), Clock(theirs=theirs, ours=ours)
    with uncompiled():
        fused = with_kernels(graph.model, (), False, clock, LOG)
    chosen = [kernel_of(node).code() for node in fused.graph if node.op_type == "dense"] if fused else []
    assert len(clock.asked) == len(ours) and chosen == ([] if winner is None else [clock.asked[winner]] * 2)


def test_layers_that_differ_in_their_activations_share_a_search(monkeypatch):
    lift_limits(monkeypatch)
    graph = graph_of(nn.Sequential(conv(), nn.GELU(), conv(), nn.ReLU()), rand(*VOLUME))
    with uncompiled():
        fused = with_kernels(graph.model, (), False, clock := Clock(theirs=1, ours=(0.2, 0.1)), LOG)
    chosen = [kernel_of(node).code() for node in fused.graph if node.op_type == "dense"]
    assert [(each["after"], each["rows"]) for each in chosen] == [
        (name, clock.asked[1]["rows"]) for name in ("gelu", "leaky")
    ]


@pytest.mark.parametrize(("likeliest", "tried"), [(0.2, 4), (0.11, 5)])
def test_a_family_whose_likeliest_is_far_behind_ends_the_search(monkeypatch, likeliest, tried):
    lift_limits(monkeypatch)
    clock = Clock(theirs=1, ours=(0.1, 0.3, 0.3, likeliest, 0.3))
    with uncompiled():
        with_kernels(graph_of(conv(), rand(*VOLUME)).model, (), True, clock, LOG)
    assert len(clock.asked) == tried


@pytest.mark.parametrize(("theirs", "cudnn", "winner"), [(0.3, 0.2, "dense"), (0.3, 0.05, "cudnn"), (0.02, 0.05, None)])
def test_cudnn_is_in_the_race(theirs, cudnn, winner, monkeypatch):
    lift_limits(monkeypatch)
    with uncompiled():
        clock = Clock(theirs=theirs, ours=(0.1,) * 3, cudnn=cudnn)
        fused = with_kernels(graph_of(conv(), rand(*VOLUME)).model, (), False, clock, LOG)
    assert (fused and next(filter(kernel_of, fused.graph)).op_type) == winner


def test_a_small_network_is_not_worth_compiling_for():
    assert with_kernels(graph_of(conv(), rand(*VOLUME)).model, (), True, Clock(), LOG) is None


@pytest.mark.parametrize("layer", [conv(), conv(16, 3, stride=2), nn.ConvTranspose3d(16, 8, 2, 2)], ids=str)
def test_a_layer_builds_by_itself_and_its_time_is_remembered_for_that_gpu(monkeypatch, layer):
    plans = []
    monkeypatch.setattr(GpuLayerTimer, "_seconds", lambda self, build, inputs: plans.append(build()) or len(plans))
    (node,) = matmuls_and_convs(graph_of(layer, rand(*VOLUME)).model.graph)
    assert [GpuLayerTimer(DEVICE, "fp16", {"gpu": name}, THREADS, LOG).backend(node) for name in "aab"] == [1, 1, 2]
    assert plans[0][1:4] == b"trt"


@pytest.mark.parametrize("failure", [BuildError("no memory"), RunError("no memory"), torch.OutOfMemoryError()])
def test_a_failure_is_not_remembered_as_a_time(monkeypatch, failure):
    (node,), outcomes = matmuls_and_convs(graph_of(conv(), rand(*VOLUME)).model.graph), Mock(side_effect=[failure, 0.5])
    monkeypatch.setattr(GpuLayerTimer, "_seconds", outcomes)
    first, *later = [GpuLayerTimer(DEVICE, "fp16", {}, THREADS, LOG).backend(node) for _ in range(3)]
    assert first in (0, math.inf) and later == [0.5, 0.5]


def raced(monkeypatch, network):
    """The kernels that win when all that compile take the same time, and TensorRT longer."""
    monkeypatch.setattr(GpuLayerTimer, "_seconds", lambda self, build, inputs: 1e-3)
    monkeypatch.setattr(GpuLayerTimer, "backend", lambda self, node: 1)
    monkeypatch.setattr(GpuLayerTimer, "_units", [1e-12, 1e-9])
    lift_limits(monkeypatch)
    log = Log(None, "net")
    fused = with_kernels(
        graph_of(network, rand(*VOLUME)).model, (), False, GpuLayerTimer(DEVICE, "fp16", {}, THREADS, log), log
    )
    return [node.op_type for node in fused.graph if kernel_of(node) and node.op_type != "finish"]


def test_without_triton_convolutions_go_to_cudnn(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert raced(monkeypatch, nn.Sequential(conv(), nn.ReLU(), conv(16, 32))) == ["cudnn", "normalise"] * 2
    (warning,) = warnings_in(caplog)
    assert "Triton cannot be used" in warning


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda S: S["rows"] == 64, ["dense", "dense"]),
        (lambda S: S["after"] == "gelu", ["cudnn", "normalise", "dense"]),
    ],
    ids=["a tile", "an activation that was not timed"],
)
def test_a_variant_that_does_not_compile_costs_no_other_its_place(monkeypatch, caplog, fails, expected):
    import triton

    def compile(source, target, options):
        (record,) = source.constants.values()
        if fails({name: field.value for name, field in record._asdict().items()}):
            failures.append(record)
            raise RuntimeError("out of registers")
        return SimpleNamespace(metadata=SimpleNamespace(name="dense", num_warps=4, shared=0), asm={"cubin": b"code"})

    failures = []
    monkeypatch.setattr(triton, "compile", compile)
    assert raced(monkeypatch, nn.Sequential(conv(), nn.GELU(), conv(), nn.ReLU())) == expected
    assert failures and not warnings_in(caplog)


@needs_gpu
@pytest.mark.parametrize("kernels", ["auto", "portable", "none"])
def test_a_depthwise_layer_wins_its_race_unless_kernels_are_off(hook, kernels):
    model = hook(nn.Conv3d(32, 32, 3, padding=1, groups=32), precision="fp16", kernels=kernels)
    check(model, rand(1, 32, 96, 96, 96), _tolerance=5e-3)
    assert (len(model._trt_compiler.engine._step.steps) > 1) == (kernels != "none")


@needs_gpu
@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_long_sums_are_as_accurate_as_under_autocast(hook, kernels, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layers = conv(256, 256), nn.ReLU(), conv(256, 256, groups=2), nn.Flatten(2), nn.Linear(4096, 512)
    model, x = hook(nn.Sequential(*layers), precision="fp16", kernels=kernels), rand(1, 256, 16, 16, 16)
    exact = unhooked(model)(x)
    with torch.autocast("cuda"):
        allowed = 1.5 * relative_error(unhooked(model)(x).float(), exact)
    assert relative_error(check(model, x), exact) < allowed
