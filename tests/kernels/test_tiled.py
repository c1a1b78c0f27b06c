import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from tests.graph.rewrites.cases import model_of, node
from tests.helpers import DEVICE, assert_same, check, needs_gpu, output_of, rand, record, start_python

pytest.importorskip("triton")
pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt import release
from monai_trt.backends import choose_backend, tensorrt
from monai_trt.backends.tensorrt import stopwatch
from monai_trt.cache import timings
from monai_trt.graph.matching import NormNode, is_marked
from monai_trt.graph.precision import Precision, lowered
from monai_trt.kernels import nvrtc, triton_compiler
from monai_trt.kernels.attention import settings as attention
from monai_trt.kernels.neighbours import Curve
from monai_trt.kernels.nodes import kernel_of
from monai_trt.kernels.norm import settings as norm
from monai_trt.kernels.partition import with_kernels
from monai_trt.kernels.tiled import choice
from monai_trt.kernels.tiled.layer import layer_of
from monai_trt.kernels.tiled.settings import TiledSettings, compiled, tiles
from monai_trt.runtime.cuda import chain
from tests.kernels import test_partition, tiled_cases
from tests.kernels.test_partition import LOG, built, graph_of, imitated, kernels_in
from tests.kernels.tiled_cases import NETWORKS, SHAPE, mark_all, random_layer

HALF = ir.DataType.FLOAT16


def marked_graph(model, x):
    graph = graph_of(model, x, "tf32", dynamic_batchsize=[1, 2, 4])  # with the rewrites that any GPU gets
    mark_all(graph.model)
    return replace(graph, model=lowered(graph.model, Precision("fp16")))


def interpret_all():
    imitate = test_partition.imitate

    def either(link, *inputs):
        return (tiled_cases.interpret if tiled_cases.is_tiled(link) else imitate)(link, *inputs)

    with tiled_cases.interpreting(), patch.object(test_partition, "imitate", either):
        for seed in range(24):
            model, x, expected = random_layer(seed)
            (actual,) = imitated(SimpleNamespace(model=model), [x])
            torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-3)
        for make in NETWORKS.values():
            graph = marked_graph(model := make(), x := rand(*SHAPE))
            assert_same(imitated(graph, [x])[0], model(x), 5e-3)
    print("all agree")


def test_any_layer_and_whole_networks_in_tritons_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # which Triton reads as it is imported
    assert output_of(start_python("from tests.kernels.test_tiled import *; interpret_all()")) == "all agree"


def test_the_neighbours_are_taken_in_and_the_rest_builds():
    graph = marked_graph(NETWORKS["bottleneck"](), rand(*SHAPE))
    left = {each.op_type for each in with_kernels(graph.model, LOG).graph if not kernel_of(each)}
    assert left <= {"Cast", "Identity", "ReduceMean"} and kernels_in(built(graph)) == {"dense": 4}
    with tiled_cases.interpreting():
        fused = with_kernels(marked_graph(NETWORKS["MedNeXt"](), rand(*SHAPE)).model, LOG)
    assert not {"GroupNormalization", "Gelu", "moments", "normalise"} & {each.op_type for each in fused.graph}


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
def test_the_portable_kernels_compile_for(monkeypatch, architecture):
    for module in (triton_compiler, nvrtc):
        monkeypatch.setattr(module, "architecture", lambda: architecture)
    image = ir.val("image", HALF, ir.Shape([1, 8, 4, 4]))
    kernels = [
        attention.compiled(attention.AttentionSettings(1, 64, 64, 32, 1.0)),
        norm.moments_kernel(image),
        norm.affine_kernel(NormNode(image, 2, np.ones(8), np.ones(8), 1e-5), 4),
        norm.normalise_kernel(image, norm.NormaliseSettings(8, True, False, True, 0.1, True)),
    ]
    for seed in (1, 3):
        layer = layer_of(next(filter(is_marked, random_layer(seed)[0].graph)))
        settings = TiledSettings(HALF, layer.geometry, tiles(layer.geometry)[0], last=Curve("gelu"), gives_moments=True)
        kernels.append(compiled(settings, layer))
    assert all(f"sm_{architecture}".encode() in kernel.cubin for kernel in kernels)
    assert max(kernel.shared_bytes for kernel in kernels) <= 99 * 1024  # which every one of them has


class Clock:
    """Gives the times that it is told, and notes what it was asked."""

    def __init__(self, theirs, ours):
        self.theirs, self.ours, self.asked = theirs, iter(ours), []

    def backend(self, node, batch):
        self.asked.append("backend")
        return self.theirs

    def kernel(self, kernel, operands):
        self.asked.append("kernel")
        return next(self.ours, math.inf)

    def floor(self, operations, elements):
        return 1e-4 if operations else 0

    def remembered(self, key, measure):
        return timings.remembered(key, {}, measure)


@pytest.mark.parametrize(
    ("theirs", "ours", "winner"), [(1e-3, [9e-4, 5e-4], 1), (1e-3, [9.9e-4], None), (1.1e-4, [], None)]
)
def test_the_faster_is_chosen_and_a_layer_is_timed_once(theirs, ours, winner):
    clock = Clock(theirs, ours)
    for _ in range(2):
        nodes = [node("Conv", "x,w", "a", pads=[1] * 6), node("Conv", "a,w", "y", pads=[1] * 6)]
        model = model_of(nodes, {"x": [1, 16, 64, 64, 64]}, {"w": np.ones((16, 16, 3, 3, 3), np.float32)})
        options = tiles(layer_of(model.graph[0]).geometry)
        with tiled_cases.interpreting():
            assert choice.choose(model, HALF, clock) == (0 if winner is None else 2)
        assert winner is None or str(list(options[winner])) in model.graph[1].metadata_props.values()
    assert clock.asked == ["backend", *["kernel"] * len(options) * bool(ours)]


@pytest.mark.parametrize("seed", [1, 3, 4])
def test_a_layer_builds_by_itself_for_timing(monkeypatch, seed):
    plans = []
    monkeypatch.setattr(stopwatch.Stopwatch, "_seconds", lambda self, build, shape: plans.append(build()))
    model, x, _ = random_layer(seed)
    layer = next(filter(is_marked, model.graph))
    for weight in layer.inputs[1:]:
        weight.const_value = ir.tensor(weight.const_value.numpy().astype(np.float32))
    watch = stopwatch.Stopwatch(DEVICE, "fp16", tensorrt.FOR_HOPPER, {})
    watch.backend(layer, len(x))
    assert choice._kernels(watch, layer_of(layer), len(x), HALF) and all(plans)


@needs_gpu
@pytest.mark.parametrize("first", range(0, 48, 12))
def test_any_layer_on_the_gpu(first):
    backend = choose_backend("tensorrt", DEVICE)
    for seed in range(first, first + 12):
        precision = "bf16" if seed % 4 == 1 else "fp16"
        model, x, expected = random_layer(seed, precision)
        assert (plan := backend.build(model, precision, (), {}, LOG)).startswith(chain.MAGIC)
        actual = backend.load(plan, None, False)({"x": x.cuda()}, 0)["y"]
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-2 if precision == "bf16" else 1e-3, atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_whole_networks_on_the_gpu(hook, monkeypatch, name):
    monkeypatch.setattr(tensorrt, "choose", mark_all)
    model = hook(NETWORKS[name](), precision="fp16", kernels="portable", dynamic_batchsize=[1, 2, 4])
    check(model, rand(*SHAPE), _tolerance=5e-3)
    release(model)
    check(model, rand(3, *SHAPE[1:]), _tolerance=5e-3)
    assert isinstance(model._trt_compiler.engine._step, chain.Chain) and record(model).builds == 1


@needs_gpu
@pytest.mark.parametrize("kernels", ["portable", "none"])
def test_a_layer_is_timed_unless_kernels_are_off(hook, monkeypatch, kernels):
    times, backend = [], stopwatch.Stopwatch.backend
    monkeypatch.setattr(stopwatch.Stopwatch, "backend", lambda *args: times.append(backend(*args)) or 1.0)
    model = hook(nn.Conv3d(32, 32, 3, padding=1, groups=32), precision="fp16", kernels=kernels)
    check(model, rand(1, 32, 48, 48, 48), _tolerance=5e-3)
    assert isinstance(model._trt_compiler.engine._step, chain.Chain) == (kernels == "portable") == bool(times)
    assert all(0 < seconds < 1 for seconds in times)
