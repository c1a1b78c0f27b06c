"""Linear layers, layer norms and the views between them, without a GPU."""

import json
import sys
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch
from torch import nn

from tests.helpers import Net, assert_same, output_of, rand, start_python, warnings_in
from tests.kernels.cases import LOG, as_tuple, graph_of
from tests.kernels.imitation import imitate, imitated, uncompiled, use_the_interpreter
from tests.kernels.tokens import (
    NETWORKS,
    TILES,
    Favours,
    assert_linear_computes,
    assert_norm_computes,
    counted,
    lift_limits,
    mlp,
)

pytest.importorskip("triton")
pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt.timer import GpuLayerTimer
from monai_trt.kernels import gpu
from monai_trt.kernels.linear.layer import GELU
from monai_trt.kernels.linear.settings import EPILOGUE
from monai_trt.kernels.nodes import kernel_of
from monai_trt.kernels.partition import with_kernels
from monai_trt.kernels.partition.cutting import cut_at_kernels
from monai_trt.kernels.partition.layout import drop_outer_transposes
from monai_trt.reporting import Log
from monai_trt.runtime.cuda import chain
from monai_trt.runtime.cuda.launch import VIEW_MAGIC
from monai_trt.runtime.cuda.view import ViewStep
from tests.kernels.test_partition import built

WINNERS = ["linear", "cublas"]


@cache
def exported(name):
    torch.manual_seed(0)
    make, shape, _ = NETWORKS[name]
    model = make().eval()
    return model, graph_of(model, rand(*shape), dynamic_batchsize=[1, 2, 4])


def fused(graph, timer):
    with uncompiled():
        return with_kernels(graph.model, graph.conditions.profiles, False, timer, LOG)


def steps_of(model):
    return [link.op_type if isinstance(link, ir.Node) else "engine" for link in cut_at_kernels(model)]


def interpret_everything():
    lift_limits(pytest.MonkeyPatch())
    torch.manual_seed(0)
    with uncompiled():
        for seed in range(10):
            for tile in (TILES[seed % 3], EPILOGUE):
                assert_linear_computes(seed, tile, imitate, tokens=[600 if seed == 2 else 67])
        for index, width in enumerate((8, 96, 768, 1024)):
            assert_norm_computes(width, index % 2, index != 1, imitate)
        for name, (_, shape, _) in NETWORKS.items():
            model, conditions = torch.load(f"{name}.pt", map_location="cpu", weights_only=False)
            graph, x = SimpleNamespace(model=ir.load(f"{name}.onnx"), conditions=conditions), rand(3, *shape[1:])
            for winner in WINNERS:
                print(name, winner, file=sys.stderr)
                assert_same(imitated(fused(graph, Favours(winner=winner)), x), as_tuple(model(x)), 2e-3)
    print("all agree")


def test_the_kernels_and_the_links_compute_their_layers(monkeypatch, tmp_path):
    for name in NETWORKS:
        model, graph = exported(name)
        torch.save((model, graph.conditions), tmp_path / f"{name}.pt")
        ir.save(graph.model, tmp_path / f"{name}.onnx")
    use_the_interpreter(monkeypatch)
    code = "from tests.kernels.test_tokens import *; interpret_everything()"
    assert output_of(start_python(code, cwd=tmp_path)) == "all agree"


@pytest.mark.parametrize("winner", WINNERS)
@pytest.mark.parametrize("name", NETWORKS)
def test_only_attention_and_the_ends_are_left_to_tensorrt(monkeypatch, name, winner):
    lift_limits(monkeypatch)
    steps = steps_of(model := fused(exported(name)[1], Favours(winner=winner)))
    assert counted(steps) == NETWORKS[name][2] and winner in steps
    left = {"MatMul", "Gelu", "Mul", "Sigmoid", "Split"} & {node.op_type for node in model.graph}
    assert left == ({"Gelu", "Mul"} if name == "untaken" else set())
    if name in ("ConvNeXt", "layer scale", "gated", "activations"):
        assert not {"engine", "conversion"} & set(steps[1:-1])
    if winner == "cublas" and name == "MONAI":
        assert (steps.count("sum_and_norm"), steps.count("epilogue")) == (4, 2)


@pytest.mark.parametrize("name", ["ViT", "grids", "deep"])
def test_the_rest_builds(monkeypatch, name):
    lift_limits(monkeypatch)
    graph = exported(name)[1]
    assert built(graph, fused(graph, Favours())).startswith(chain.MAGIC)


def test_an_image_that_is_a_view_of_tokens_is_no_output_since_nothing_would_write_it(monkeypatch):
    def forward(self, x):
        image = self.layers(x).permute(0, 3, 1, 2)
        return image.permute(0, 2, 3, 1), nn.functional.max_pool2d(image, 2)

    lift_limits(monkeypatch)
    (network := Net(forward)).layers = mlp(nn.GELU(), 16, 24)
    model = fused(graph_of(network.half(), rand(2, 6, 8, 16).half()), Favours())
    drop_outer_transposes(model)
    assert "view" in [node.op_type for node in model.graph]
    assert "view" not in [value.producer().op_type for value in model.graph.outputs]


def test_small_layers_stay_in_tensorrt_untimed():
    assert fused(exported("gated")[1], SimpleNamespace(threads=None)) is None


@dataclass
class Close(Favours):
    theirs: float = 0

    def backend(self, node):
        return self.theirs

    def floor(self, operations, elements):
        return 0


@pytest.mark.parametrize(("theirs", "leaves"), [(0.9, False), (1 + 1e-7, False), (1.1, True)])
def test_a_group_leaves_tensorrt_if_it_gains_more_than_its_cuts_cost(monkeypatch, theirs, leaves):
    lift_limits(monkeypatch)
    assert (fused(exported("gated")[1], Close(theirs=theirs)) is not None) == leaves


def test_each_way_to_compute_a_product_can_be_built_for_timing(monkeypatch):
    plans = []
    lift_limits(monkeypatch)
    monkeypatch.setattr(GpuLayerTimer, "_seconds", lambda self, build, inputs: plans.append(build()) or 1)
    monkeypatch.setattr(GpuLayerTimer, "_units", [1e-12, 1e-9])
    timer = GpuLayerTimer(torch.device("cpu"), "bf16", {}, Favours.threads, LOG)
    with_kernels(graph_of(nn.Sequential(*mlp(nn.GELU())[:2]), rand(2, 9, 64), "bf16").model, (), False, timer, LOG)
    assert [plan.startswith(chain.MAGIC) for plan in plans] == [False, True, True, True]


def test_without_triton_tokens_stay_in_tensorrt(monkeypatch, caplog):
    graph = exported("gated")[1]
    lift_limits(monkeypatch)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert with_kernels(graph.model, graph.conditions.profiles, False, Favours(), Log(None, "net")) is None
    assert "Triton cannot be used" in warnings_in(caplog)[0]


def test_the_kernels_compile_for_ampere_and_a_tiny_layer_scale_stays_exact(monkeypatch):
    lift_limits(monkeypatch)
    monkeypatch.setattr(gpu, "architecture", lambda: gpu.AMPERE)
    network, graph = exported("layer scale")
    model = with_kernels(graph.model, graph.conditions.profiles, False, Favours(), LOG)
    codes = [kernel_of(node).code() for node in model.graph if node.op_type in ("linear", "layer_norm", "sliding")]
    assert len(codes) == 9 and all(b"sm_80" in code.cubin for code in codes)
    assert max(code.shared_bytes for code in codes) <= 99 * 1024
    last = [kernel_of(node) for node in model.graph if node.op_type == "linear"][-1]
    assert last.weights().startswith(network[-1].gamma.numpy(force=True).tobytes())


def test_the_fitted_gelu_is_far_closer_than_the_usual_tanh_form():
    x, (first, third, fifth) = torch.linspace(-30, 30, 60001).double(), GELU.coefficients
    square = x.square().clamp(max=50)
    fitted = x / 2 * (1 + torch.tanh(x * (first + third * square + fifth * square**2)))
    assert (fitted - nn.functional.gelu(x)).abs().max() < 2.6e-5


class Recorded:
    """A step that gives a tensor like its first input, and notes its addresses."""

    is_one_launch = True

    def __init__(self, inputs, output):
        self.inputs, self.outputs, self.dtypes = inputs, [output], dict.fromkeys([*inputs, output], torch.float16)

    def configure(self, profile, shapes, stream):
        return shapes[:1], 0

    def layer_times(self, addresses, scratch, stream):
        self.addresses = addresses
        return []


def view(source, result, sizes):
    node = {"inputs": [source], "outputs": [result], "dtypes": dict.fromkeys([source, result], "FLOAT16")}
    return ViewStep(VIEW_MAGIC + json.dumps(node | {"sizes": sizes}).encode())


def test_a_view_shares_its_sources_memory_and_keeps_it_in_use():
    first, second, third, last = (
        Recorded(*each) for each in ((["x"], "a"), (["a"], "b"), (["b"], "y"), (["a2", "y1"], "z"))
    )
    views = view("a", "a1", [-1, 8]), view("a1", "a2", ["0", 2, 4]), view("y", "y1", [-1])
    steps = chain.Chain([first, *views[:2], second, third, views[2], last], ["y", "z"])
    assert steps.configure(0, [(3, 5, 8)], 0)[0] == [(3, 5, 8), (15, 2, 4)]
    steps.layer_times([1, 2, 3], 4096, 0)
    assert last.addresses == [first.addresses[1], 2, 3] and second.addresses[0] != second.addresses[1]
    assert steps._pieces[-1] == [third, views[2], last]  # which use the call's own memory, and so are not replayed
