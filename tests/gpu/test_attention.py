import sys

import pytest
import torch
from torch import nn

from monai_trt import release
from tests.helpers import assert_same, check, needs_gpu, rand, record
from tests.networks import Attentive

pytestmark = needs_gpu
pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt import TensorRT, chain, cutting  # noqa: E402


@pytest.fixture(autouse=True)
def _small_attention(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(cutting, "LEAST_SCORES", 2**12)
    monkeypatch.setattr(TensorRT, "_is_tuned", True)


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("later_keys", [1e-3, 1, 1e3])  # the last overflows the first pass
def test_the_kernel(size, later_keys):
    from monai_trt.backends.tensorrt.attention import attend

    query, (key, value) = rand(2, 3, 128, size).half(), rand(2, 2, 3, 320, size).half()
    key[:, :, 64:] *= later_keys
    expected = nn.functional.scaled_dot_product_attention(query.double(), key.double(), value.double(), scale=0.3)
    assert_same(attend(query, key, value.bfloat16(), 0.3).double(), expected, 4e-3)


def test_a_chain_is_built_loaded_and_run_on_any_stream(hook):
    model = hook(Attentive(), precision="fp16", use_cuda_graph=True)
    first = check(model, rand(2, 8, 4, 4, 8), _tolerance=1e-2)
    kept = [tensor.clone() for tensor in first]
    release(model)
    with torch.cuda.stream(torch.cuda.Stream()):
        check(model, rand(2, 8, 4, 4, 8), _tolerance=1e-2)
    assert all(map(torch.equal, first, kept))
    assert isinstance(model._trt_compiler.engine, chain.Chain)
    assert (record(model).builds, record(model).loads, record(model).precision) == (1, 1, "fp16")


def test_a_hoisted_chain_keeps_no_other_input(hook):
    class Conditioned(Attentive):
        def forward(self, x, condition):
            return super().forward(condition)[0] * x

    model, condition = hook(Conditioned(), precision="fp16", hoist=["condition"]), rand(2, 8, 4, 4, 8)
    for _ in range(2):
        check(model, rand(2, 64, 4, 4, 8), condition, _tolerance=1e-2)
    assert isinstance(model._trt_compiler.engine._stages[0], chain.Chain)


def test_without_triton_the_plan_is_one_engine(hook, monkeypatch):
    model = hook(Attentive(), precision="fp16")
    check(model, rand(2, 8, 4, 4, 8), _tolerance=1e-2)
    release(model)
    monkeypatch.setitem(sys.modules, "monai_trt.backends.tensorrt.attention", None)
    check(model, rand(2, 8, 4, 4, 8), _tolerance=1e-2)
    assert not isinstance(model._trt_compiler.engine, chain.Chain) and record(model).builds == 2
