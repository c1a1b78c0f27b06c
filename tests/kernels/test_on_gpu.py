from pathlib import Path

import onnx_ir as ir
import pytest
import torch
from torch import nn

from monai_trt import release
from monai_trt.backends import choose_backend
from monai_trt.graph.precision import Precision, lowered
from monai_trt.kernels import triton_compiler
from monai_trt.kernels.conversion import matcher as conversion
from monai_trt.kernels.nodes import kernel_node
from monai_trt.runtime.cuda import chain
from monai_trt.runtime.cuda.graphs.replay import Replay
from monai_trt.runtime.cuda.launch import kernel_names
from tests.graph.rewrites.cases import apply_rewrites, model_of, node
from tests.helpers import DEVICE, assert_same, check, needs_gpu, rand, record
from tests.kernels.cases import (  # noqa: F401
    CASES,
    LOG,
    RANGED,
    VOLUME,
    Lottery,
    Sums,
    case,
    grown,
    range_around,
    refuse_formats,
    small_kernels,
)
from tests.kernels.imitation import DTYPES
from tests.kernels.test_convolutions import on_the_gpu

pytestmark = needs_gpu
pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")


@pytest.fixture(autouse=True)
def _kernels_win(monkeypatch):
    monkeypatch.setattr("monai_trt.backends.tensorrt.GpuLayerTimer", lambda *_: Lottery(0))


def engine_of(nodes, inputs, weights, precision="fp16", opset=18):
    shapes = {name: list(tensor.shape) for name, tensor in inputs.items()}
    model = model_of(nodes, shapes, {name: tensor.numpy(force=True) for name, tensor in weights.items()}, opset=opset)
    for value in (value for item in model.graph for value in item.outputs):
        value.dtype = ir.DataType.FLOAT
    assert apply_rewrites(model, ["own_kernels"])["own_kernels"]
    backend = choose_backend("tensorrt", DEVICE)
    plan = backend.build(lowered(model, Precision(precision)), precision, (), {}, LOG)
    assert plan.startswith(chain.MAGIC)
    return backend.load(plan, None, False)


def rounded(*shape, dtype=torch.float16):
    return rand(*shape).to(dtype).float()


@pytest.mark.parametrize(("size", "queries", "keys"), [(32, 128, 320), (64, 128, 320), (32, 197, 131), (64, 70, 17)])
def test_attention(size, queries, keys):
    inputs = {"q": rounded(2, 3, queries, size), "k": rounded(2, 3, keys, size), "v": rounded(2, 3, keys, size)}
    engine = engine_of([node("Attention", "q,k,v", "y", scale=0.3)], inputs, {}, opset=23)
    for later_keys in (2**-10, 1, 2**10):  # the last overflows the first pass
        key = torch.cat([inputs["k"][:, :, :64], inputs["k"][:, :, 64:] * later_keys], 2)
        operands = (tensor.double() for tensor in (inputs["q"], key, inputs["v"]))
        expected = nn.functional.scaled_dot_product_attention(*operands, scale=0.3)
        assert_same(engine(inputs | {"k": key}, 0)["y"].double(), expected, 4e-3)


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 8), (48, 48), (64, 64), (96, 48), (128, 64)])
def test_a_norm_before_a_convolution_that_fills_the_gpu(inputs, outputs):
    x, gamma, beta = rounded(2, inputs, 70, 61, 66), rounded(inputs), rounded(inputs)
    weights = {"one": torch.eye(inputs).view(inputs, inputs, 1, 1, 1), "gamma": gamma, "beta": beta}
    weights["w"] = rounded(outputs, inputs, 3, 3, 3) / 32
    nodes = [node("Conv", "x,one", "c"), node("InstanceNormalization", "c,gamma,beta", "n"), node("Sigmoid", "n", "s")]
    nodes += [node("Mul", "s,n", "a"), node("Conv", "a,w", "y", pads=[1] * 6)]
    engine = engine_of(nodes, {"x": x}, weights)
    activated = nn.functional.silu(nn.functional.instance_norm(x, weight=gamma, bias=beta))
    actual = engine({"x": x}, 0)["y"]
    torch.testing.assert_close(actual, nn.functional.conv3d(activated, weights["w"], padding=1), rtol=2e-3, atol=1e-2)
    assert all(torch.equal(engine({"x": x}, 0)["y"], actual) for _ in range(10))


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("groups", [1, 2])  # with moments from the convolution's kernel, and from their own
def test_a_variance_that_is_small_beside_the_mean(kernel, groups):
    x = (100 + rand(1, 16, 300, 200, 200)).half().float()
    weights = {
        "w": nn.init.dirac_(torch.empty(16, 16 // groups, *[kernel] * 3), groups),
        "one": torch.ones(16),
        "zero": torch.zeros(16),
    }
    nodes = [
        node("Conv", "x,w", "c", pads=[kernel // 2] * 6, group=groups),
        node("InstanceNormalization", "c,one,zero", "y"),
    ]
    engine = engine_of(nodes, {"x": x}, weights)
    actual = engine({"x": x}, 0)["y"]
    assert_same(actual.double(), nn.functional.instance_norm(x.double()), 2e-3)
    assert torch.equal(engine({"x": x}, 0)["y"], actual)
    assert engine({"x": torch.full_like(x, 0.3)}, 0)["y"].abs().max() < 1e-2
    x[0, 3, 150, 100, 100] = torch.inf
    assert not engine({"x": x}, 0)["y"][0, 3].isfinite().any()


@pytest.mark.parametrize("name", CASES)
def test_a_chain_is_built_loaded_and_run_on_any_stream(hook, name):
    model, x, _ = case(name)
    model = hook(
        model,
        precision="fp16",
        dynamic_batchsize=[1, 2, 4],
        use_cuda_graph=len(name) % 2 == 0,
        kernels="auto" if len(name) % 3 else "portable",
    )
    first = check(model, x, _tolerance=1e-2)
    kept = torch.utils._pytree.tree_map(torch.clone, first)
    release(model)
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in (4, 1, 1, 1, 1):  # the last two replay any graph
            check(model, rand(batch, *x.shape[1:], dtype=x.dtype), _tolerance=1e-2)
    assert_same(first, kept, 0)
    assert kernel_names(Path(record(model).plans[0]).read_bytes())
    assert (record(model).builds, record(model).loads, record(model).precision) == (1, 1, "fp16")


@pytest.mark.parametrize("name", RANGED)
def test_the_kernels_serve_a_range_of_sizes(hook, name):
    model, x, kernels = case(name)
    model = hook(model, precision="fp16", input_profiles=range_around(model, x))
    for each in (x, grown(x, 3, 3, 1, 2), grown(x, 4, 3, 3, 3), grown(x, 2, 1, 2, 1), x, x, x, x):
        check(model, each, _tolerance=1e-2)
    assert len(kernel_names(Path(record(model).plans[0]).read_bytes())) >= sum(kernels.values())
    assert (record(model).builds, record(model).precision) == (1, "fp16")


@pytest.mark.parametrize("moves", [-1, 0, 1])
@pytest.mark.parametrize("sizes", [(4, 6), (3, 5, 7), (40, 33, 16)])
@pytest.mark.parametrize("types", [("FLOAT", "FLOAT16"), ("BFLOAT16", "FLOAT"), ("FLOAT16", "FLOAT16")])
def test_a_conversion_is_exact(moves, sizes, types):
    shape = (3, 24 if moves else 3, *sizes)
    source, result = (ir.val(name, ir.DataType[each], ir.Shape(shape)) for name, each in zip("ab", types, strict=True))
    (half,) = {source.dtype, result.dtype} - {ir.DataType.FLOAT}
    kernel = kernel_node(conversion._kernel(source, result, half, moves), [source], [result])
    x = rand(*shape).to(DTYPES[source.dtype])
    given, expected = (x.movedim(1, -1).contiguous() if moves == side else x for side in (-1, 1))
    actual = torch.full((x.numel() + 64,), 7, dtype=DTYPES[result.dtype], device=DEVICE)
    on_the_gpu(kernel, [shape], [given], [actual])
    assert torch.equal(actual[:-64], expected.flatten().to(actual.dtype)) and (actual[-64:] == 7).all()


@pytest.mark.parametrize("name", ["UNet", "grouped", "sums"])
def test_the_inside_of_a_chain_is_replayed_for_new_inputs_and_addresses(hook, monkeypatch, name):
    monkeypatch.setattr("monai_trt.runtime.cuda.engine._MOST_KEPT", 0)  # as for large scratch memory
    model, x, _ = case(name)
    model, addresses = hook(model, precision="fp16", dynamic_batchsize=[1, 2, 4], verify=False), []
    for batch, stream in [(2, torch.cuda.Stream()), (2, None), (3, None)]:  # each stream has memory of its own
        with torch.cuda.stream(stream), torch.no_grad():
            inputs = [rand(batch, *x.shape[1:]) for _ in range(3)]
            expected = [check(model, item, _tolerance=1e-2) for item in inputs]
            for turn in range(60):
                assert_same(model(inputs[turn % 3]), expected[turn % 3], 0)
        graphed = [piece for piece in model._trt_compiler.engine._step._pieces if isinstance(piece, Replay)]
        assert graphed and all(steps._graph for steps in graphed)
        addresses.append(graphed[0]._scratch)
    assert addresses[0] != addresses[1]

    for _ in range(5):
        torch.cuda.empty_cache()  # the scratch memory may come back at the same address, from another allocation
        with torch.no_grad():
            assert_same(model(inputs[2]), expected[2], 0)

    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [model(inputs[0]) for _ in range(20)]
    inputs[0].copy_(inputs[1])
    graph.replay()
    assert_same(outputs[-1], check(model, inputs[1], _tolerance=1e-2), 0)


def test_a_hoisted_chain_keeps_no_other_input(hook):
    class Conditioned(Sums):
        def forward(self, x, condition):
            return self.convs[0](super().forward(condition)[1] * x)

    model, condition = hook(Conditioned(), precision="fp16", hoist=["condition"]), rand(*VOLUME)
    for _ in range(2):
        check(model, rand(*VOLUME), condition, _tolerance=1e-2)
    assert all(len(stage._step.steps) > 1 for stage in model._trt_compiler.engine.steps)


def test_a_gpu_that_triton_does_not_know_runs_amperes_code(hook, monkeypatch):
    monkeypatch.setattr(triton_compiler, "_NEWEST", 0)
    model, x, _ = case("UNet")
    check(hook(model, precision="fp16", kernels="portable"), x, _tolerance=1e-2)
    assert b".target sm_80" in Path(record(model).plans[0]).read_bytes()


def test_a_chain_runs_where_tensorrt_refuses_channels_last_at_an_edge(hook, monkeypatch):
    refuse_formats(monkeypatch)
    model, x, _ = case("grouped")
    check(hook(model, precision="fp16", dynamic_batchsize=[1, 2, 4]), x, _tolerance=1e-2)
    assert kernel_names(Path(record(model).plans[0]).read_bytes())
