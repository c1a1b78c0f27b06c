"""Each way to compute attention, against float64, and networks with them through the hook."""

from pathlib import Path

import onnx_ir as ir
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from monai_trt.kernels import gpu
from monai_trt.kernels.attention import matcher
from monai_trt.kernels.attention.geometry import Axis, HeadGeometry, Packing
from monai_trt.kernels.attention.settings import HopperSettings, ShiftedSettings, ShortSettings, Tiles
from monai_trt.kernels.nodes import kernel_node
from monai_trt.runtime.cuda.launch import kernel_names, serialised
from tests.helpers import DEVICE, assert_same, check, needs_gpu, needs_hopper, rand, record
from tests.kernels.attentions import CASES, Picks, assert_computes, lift_limits
from tests.kernels.test_attention import exported, placed

pytestmark = needs_gpu
TYPES = {torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}


@pytest.fixture(autouse=True)
def _small_attention(monkeypatch):
    lift_limits(monkeypatch)


def on_the_gpu(node, shapes, inputs, outputs):
    from monai_trt.backends.tensorrt.steps import load_step

    step, stream = load_step(serialised(node), None, DEVICE), torch.cuda.current_stream()
    given = [x for value, x in zip(node.inputs, inputs, strict=True) if value.const_value is None]
    step.configure(0, [tuple(x.shape) for x in given], stream.cuda_stream)
    step.enqueue([x.data_ptr() for x in (*given, *outputs)], 0, stream.cuda_stream)
    stream.synchronize()


@pytest.mark.parametrize("name", CASES)
def test_each_way(name):
    if name in ("wide", "filled") and gpu.architecture() != gpu.HOPPER:
        pytest.skip("some of its ways need Hopper's shared memory")
    model, graph = exported(name)
    placed(graph, timer := Picks())
    assert timer.offered
    for way in timer.offered:
        assert_computes(model, graph, way, CASES[name].inputs(), on_the_gpu, DEVICE)


@pytest.mark.parametrize("later_keys", [2**-10, 2**10, torch.nan])  # the second overflows the first pass
def test_polynomials_keep_the_range_of_the_exponential(later_keys):
    query, key, value = rand(3, 2, 3, 200, 32).half()
    key[:, :, 64:72] *= later_keys
    given, result = [query, key, value.bfloat16()], torch.empty_like(query)
    *operands, output = (
        ir.val(name, TYPES[x.dtype], ir.Shape(x.shape)) for name, x in zip("qkvr", (*given, result), strict=True)
    )
    node = kernel_node(ShiftedSettings(32, Tiles(128, 64, 8, 3), 2).kernel(0.3), operands, [output])
    on_the_gpu(node, None, given, [result])
    if later_keys is torch.nan:
        assert result.isnan().all()
    else:
        assert_same(result.double(), scaled_dot_product_attention(*(x.double() for x in given), scale=0.3), 4e-3)


@needs_hopper
@pytest.mark.parametrize("keys", [1, 64, 65, 128, 777])
@pytest.mark.parametrize("last_key", [1, 8, 2**10, torch.inf, torch.nan])  # 8 needs a shift, and 2**10 a second pass
def test_hoppers_kernel_for_any_number_and_size_of_keys(keys, last_key):
    query, (key, value) = rand(2, 3, 300, 32).half().abs(), rand(2, 2, 3, keys, 32).half()
    key[0, :, -1] = key[0, :, -1].abs() * last_key
    given, result = [query, key, value], torch.full_like(query, 7)
    *operands, output = (
        ir.val(name, TYPES[x.dtype], ir.Shape(x.shape)) for name, x in zip("qkvr", (*given, result), strict=True)
    )
    axes = Axis(1, by_length=True), Axis(3), Axis(1, by_queries=True), Axis(32)
    kernel = HopperSettings(HeadGeometry(3, 32, 3, *[Packing()] * 4, axes)).kernel(0.3)
    on_the_gpu(kernel_node(kernel, operands, [output]), None, given, [result])
    expected = (0.3 * query.double() @ key.double().mT).softmax(-1) @ value.double()
    assert torch.equal(result.isnan(), expected.isnan())
    assert_same(result.double().nan_to_num(), expected.nan_to_num(), 4e-3)


@needs_hopper
@pytest.mark.parametrize(
    ("samples", "queries", "keys", "size", "dtype"),
    [
        (2, 197, 197, 64, torch.float16),
        (150, 197, 208, 64, torch.float16),  # so many heads that a block takes all queries of one
        (70, 300, 17, 32, torch.bfloat16),
        (2, 1, 257, 48, torch.float16),
        (2, 64, 320, 64, torch.float16),
    ],
)
@pytest.mark.parametrize("last_key", [1, 2**10, torch.inf, torch.nan])
def test_the_kernel_for_few_keys(samples, queries, keys, size, dtype, last_key):
    query, (key, value) = rand(samples, 3, queries, size).to(dtype).abs(), rand(2, samples, 3, keys, size).to(dtype)
    key[0, :, -1] = key[0, :, -1].abs() * last_key
    given, result = [query, key, value], torch.full_like(query, 7)
    *operands, output = (
        ir.val(name, TYPES[dtype], ir.Shape(x.shape)) for name, x in zip("qkvr", (*given, result), strict=True)
    )
    axes = Axis(1, by_length=True), Axis(3), Axis(1, by_queries=True), Axis(size)
    kernel = ShortSettings(HeadGeometry(3, size, 3, *[Packing()] * 4, axes), keys, TYPES[dtype]).kernel(0.3)
    on_the_gpu(kernel_node(kernel, operands, [output]), None, given, [result])
    expected = (0.3 * query.double() @ key.double().mT).softmax(-1) @ value.double()
    assert torch.equal(result.isnan(), expected.isnan())
    assert_same(result.double().nan_to_num(), expected.nan_to_num(), torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("name", "precision", "library"),
    [
        ("plain", "fp16", "cudnn"),
        ("ranged", "bf16", "flash"),
        ("ranged", "bf16", None),
        ("padded", "fp16", None),
        ("rotated", "fp16", None),
        ("windows", "bf16", None),
        ("SAM's windows", "bf16", None),
        ("SAM's grid", "fp16", None),
    ],
)
def test_a_network_through_the_hook(hook, monkeypatch, name, precision, library):
    monkeypatch.setattr("monai_trt.backends.tensorrt.GpuLayerTimer", lambda *_: Picks(way=library))
    case = CASES[name]
    model = hook(case.network(), precision=precision, use_cuda_graph=True, **case.ranges())
    for x in case.inputs():
        for _ in range(5):  # the last replay a graph
            check(model, x.to(DEVICE), _tolerance=4e-3 if precision == "fp16" else 3e-2)
    kernels = {"fused_attention"} if library else set(case.kernels)
    assert kernels <= set(kernel_names(Path(record(model).plans[0]).read_bytes()))
    assert (record(model).builds, record(model).precision) == (1, precision)


@pytest.mark.parametrize("name", ["plain", "biased"])
def test_every_way_can_be_timed(hook, monkeypatch, name):
    times, fastest = [], matcher._fastest

    def noted(layer, jobs, timer):
        times.extend(job.result() for job in jobs.values())
        return fastest(layer, jobs, timer)

    monkeypatch.setattr(matcher, "_fastest", noted)
    case = CASES[name]
    check(hook(case.network(), precision="fp16"), next(case.inputs()).to(DEVICE), _tolerance=4e-3)
    assert len(times) >= 4 and all(0 < time < 1e-2 for time in times), times
