"""Linear layers and layer norms: each against float64, and then through the hook."""

from functools import partial
from pathlib import Path

import onnx_ir as ir
import pytest
import torch

from monai_trt.kernels.linear.settings import EPILOGUE
from monai_trt.runtime.cuda.launch import kernel_names
from tests.helpers import check, needs_gpu, needs_hopper, rand, record
from tests.kernels.imitation import on_memory
from tests.kernels.test_convolutions import on_the_gpu
from tests.kernels.tokens import (
    NETWORKS,
    TILES,
    Favours,
    assert_linear_computes,
    assert_norm_computes,
    counted,
    lift_limits,
)

pytestmark = needs_gpu
pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

run = partial(on_memory, on_the_gpu)


def half(seed):
    return ir.DataType.BFLOAT16 if seed % 7 == 3 else ir.DataType.FLOAT16


@pytest.mark.parametrize("seed", range(12))
def test_a_linear_layer_and_the_pass_after_cublas(seed):
    large = torch.cuda.get_device_properties().shared_memory_per_block_optin >= 144 * 1024
    for tile in (TILES[seed // 4 if large else 0], EPILOGUE):
        assert_linear_computes(seed, tile, run, half(seed))


@needs_hopper
@pytest.mark.parametrize("seed", range(12))
def test_a_linear_layer_on_hopper(seed):
    """The most tokens give each block several tiles."""
    assert_linear_computes(seed, (256, 192, 128)[seed // 4], run, half(seed), tokens=(1, 67, 30001))


@pytest.mark.parametrize(("seed", "width"), list(enumerate([8, 96, 768, 1024, 1280, 8192])))
def test_a_norm(seed, width):
    for adds in (False, True):
        assert_norm_computes(width, adds, seed % 3 != 1, run, half(seed))


@pytest.mark.parametrize(
    ("name", "winner"),
    [
        *[("ViT", "linear"), ("MONAI", "cublas"), ("ConvNeXt", "linear"), ("layer scale", "cublas")],
        *[
            ("grids", "linear"),
            ("deep", "cublas"),
            ("ViT", "pipelined"),
            ("gated", "pipelined"),
            ("gated", "cublas"),
            ("activations", None),
        ],
    ],
)
def test_a_network_runs_in_the_kernels(hook, monkeypatch, name, winner):
    """Without a winner, our kernel and cuBLAS are timed."""
    lift_limits(monkeypatch)
    if winner:
        monkeypatch.setattr("monai_trt.backends.tensorrt.GpuLayerTimer", lambda *_: Favours(winner=winner))
    else:
        monkeypatch.setattr("monai_trt.backends.tensorrt.GpuLayerTimer.backend", lambda *_: 1)
    make, shape, layers = NETWORKS[name]
    model = hook(make().eval(), precision="fp16", dynamic_batchsize=[1, 2, 4])
    for batch in (2, 4, 1, 1, 1, 1, 1):  # the last replay a graph
        check(model, rand(batch, *shape[1:]), _tolerance=5e-3)
    assert counted(kernel_names(Path(record(model).plans[0]).read_bytes())) == layers
    assert (record(model).builds, record(model).precision) == (1, "fp16")
