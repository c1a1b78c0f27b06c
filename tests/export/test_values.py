"""A graph means what PyTorch means at every scale. Verification is off, so that nothing mends or hides a miss."""

import pytest
import torch
import torch.nn.functional as F

from monai_trt.reporting import Log
from tests.export.formulas import Formulas, misses, pairs
from tests.graphs import export
from tests.helpers import BACKEND, check, rand, record

on_onnx_runtime = pytest.mark.skipif(BACKEND != "onnxruntime", reason="TensorRT keeps its own kernels for these")

SIMPLIFIED = {
    "added epsilon": lambda x, y: x / (y.abs() + 1e-8),
    "subtracted epsilon": lambda x, y: x - 1e-8,
    "factor near 1": lambda x, y: (x > 0) * 0.999999 < 1,
    "divisor near 1": lambda x, y: (x > 0) / 1.000001 < 1,
    "z-score": lambda x, y: (x.relu() - x.relu().mean()) / (x.relu().std() + 1e-8),
    "clips apart": lambda x, y: x.clamp(0, 1).clamp(2, 3),
    "bounds of two types": lambda x, y: x.clamp(0, 0.5) + torch.clip(y, min=1e-6, max=1) + x.clone().clamp_(2, 1.5),
    "a measured bound": lambda x, y: x.clamp(0, y.abs().amax()) + x.long().clamp(0.5, 3),
    "clip below a ReLU": lambda x, y: x.clamp(max=-1).relu(),
    "regrouped product": lambda x, y: (x[0, 0].reshape(4, 4, 4) @ y[0, 0].reshape(4, 4, 4)).reshape(8, 8),
}
EXPONENTIAL = {
    "logsigmoid": lambda x, y: F.logsigmoid(x),
    "softplus": lambda x, y: F.softplus(x),
    "softplus with settings": lambda x, y: F.softplus(x, 2.0, 1.0),
    "mish": lambda x, y: F.mish(x),
    "log1p": lambda x, y: x.abs().log1p(),
    "expm1": lambda x, y: (-x.abs()).expm1(),
    "logaddexp": lambda x, y: torch.logaddexp(x, y),
    "logaddexp2": lambda x, y: torch.logaddexp2(x, y),
    "logsumexp": lambda x, y: x.logsumexp((1, -1)),
    "logcumsumexp": lambda x, y: x[..., :3].logcumsumexp(-1),
    "log_softmax": lambda x, y: x.log_softmax(1),
    "loss of logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.clamp(0.2, 0.8), reduction="none"),
}
DIVIDING = {
    "remainder": lambda x, y: x % -4,
    "floor": lambda x, y: x // 4,
    "truncation": lambda x, y: x.div(4, rounding_mode="trunc"),
    "large integers": lambda x, y: (x.long() + 2**28).div(7, rounding_mode="floor") % 5,
    "negative integers": lambda x, y: x.long() // 7 + x.long().div(7, rounding_mode="trunc"),
    "angle": lambda x, y: torch.atan2(x, y - 0.5),
}
MASKED = {  # in a part of the rows, and for some values in all, every key is hidden
    "boolean mask": lambda x, y: F.scaled_dot_product_attention(x.tanh(), y.tanh(), y, x > 1),
    "added mask": lambda x, y: F.scaled_dot_product_attention(x.tanh(), y.tanh(), y, (x > 1).to(x).log()),
}
USUAL = {
    "normalize": lambda x, y: F.normalize(x),
    "cosine": lambda x, y: F.cosine_similarity(x, y),
    "variance": lambda x, y: x.var((2, 3)),
    "power": lambda x, y: x**3,
    "round": lambda x, y: (x / 2).round(),
    "padded maximum": lambda x, y: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3),
}
FORMULAS = SIMPLIFIED | EXPONENTIAL | DIVIDING | MASKED | USUAL


def test_operators_at_every_scale(hook):
    formulas = dict(FORMULAS)
    if BACKEND == "onnxruntime":  # TensorRT has none
        formulas["adding scatter"] = lambda x, y: x.index_put((torch.arange(2),), y, accumulate=True)
    assert not misses(hook(Formulas(formulas), verify=False), pairs(2, 4, 8, 8))


@on_onnx_runtime
def test_small_results_keep_their_digits(hook):
    formulas = {
        "sigmoid": lambda x, y: x.sigmoid(),
        "silu": lambda x, y: F.silu(x),
        "elu": lambda x, y: F.elu(x, 0.5),
        "selu": lambda x, y: F.selu(x),
        "celu": lambda x, y: F.celu(x, 2.0),
        "remainder": lambda x, y: x % 0.1,
        "floor": lambda x, y: x // 0.1,
    }
    assert not misses(hook(Formulas(formulas), verify=False), pairs(64))


@on_onnx_runtime
def test_statistics_of_large_windows(hook):
    def spelled_out(x, y):
        centred = (x := x.flatten(2)) - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()

    weight, bias = rand(4), rand(4)
    formulas = {
        "instance": lambda x, y: F.instance_norm(x, weight=weight.to(x), bias=bias.to(x)),
        "group": lambda x, y: F.group_norm(x, 2, weight.to(x), bias.to(x)),
        "layer": lambda x, y: F.layer_norm(x, x.shape[1:], y[0], y[0]),
        "spelled out": spelled_out,
        "mean": lambda x, y: x.mean(),
        "deviation": lambda x, y: x.std((2, 3, 4)),
        "length": lambda x, y: x.norm(),
    }
    x, y = rand(1, 4, 64, 64, 64), rand(1, 4, 64, 64, 64)
    air = x.abs()
    air[:, :, 8:] = -3.3
    cases = {"mostly air": (air, y), "far from zero": (x + 100, y)}
    assert not misses(hook(Formulas(formulas), verify=False), cases, 1e-5, torch.float64)


@on_onnx_runtime
def test_an_extreme_is_nan_wherever_a_nan_is(hook):
    model = hook(Formulas({"both": lambda x, y: torch.stack([x.amax(1), x.amin(1), x.max(1).values])}), verify=False)
    x = rand(4, 3)
    x.diagonal().fill_(torch.nan)
    with torch.no_grad():
        torch.testing.assert_close(model(x, x), model.orig_forward(x, x), equal_nan=True)
    assert record(model).engine_calls == 1


def test_ignored_arguments_are_left_to_pytorch(hook):
    model = hook(Formulas({"sum": lambda x, y: F.avg_pool2d(x, 2, divisor_override=1)}), verify=False, fallback=False)
    check(model, rand(1, 1, 4, 4), rand())


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_tensorrt_builds_them_without_its_overflowing_forms(precision):
    pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")
    from monai_trt.backends.tensorrt.build import build_engine

    inputs = {name: rand(2, 4, 8, 8, dtype=torch.float16) for name in "xy"}
    model = export(Formulas(FORMULAS), inputs, precision)[0].model
    operators = [node.op_type for node in model.graph]
    assert not {"LogSoftmax", "ReduceLogSumExp", "Softplus", "Mish"} & set(operators)
    assert operators.count("Attention") == (len(MASKED) if precision == "fp16" else 0)
    assert build_engine(model, precision, (), {}, Log(None, "net"))[1:4] == b"trt"
