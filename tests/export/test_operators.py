"""Operators that a backend lacks are spelled out, or run in PyTorch between its engines."""

import random
from pathlib import Path

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from monai_trt import BuildError, ExportError, load, save
from monai_trt.backends import choose_backend
from monai_trt.graph.partition import partition
from monai_trt.graph.torch_operator import is_step
from monai_trt.reporting import Log
from monai_trt.runtime import steps
from tests.export.formulas import Formulas
from tests.graphs import export
from tests.helpers import DEVICE, Net, assert_same, check, needs_gpu, rand, record, warnings_in


def _unpooled(x, y):
    pooled, places = F.max_pool3d(x, 2, return_indices=True)
    return F.max_unpool3d(2 * pooled, places, 2)


SPELLED_OUT = {
    "area": lambda x, y: F.interpolate(x, scale_factor=0.5, mode="area"),
    "uneven average": lambda x, y: F.adaptive_avg_pool3d(x, (3, None, 11)),
    "extremes": lambda x, y: x / x.amax() + y.amin(),
    "global maximum": lambda x, y: F.adaptive_max_pool3d(x, 1),
    "ceil mode": lambda x, y: F.avg_pool3d(x, 3, 2, 1, True) + F.max_pool3d(y, 3, 2, 1, ceil_mode=True),
    "places": lambda x, y: (x.argmax(), y.flatten().argmin(0, keepdim=True), x[0, 0, 0, 0].max(0).indices),
    "signs": lambda x, y: x.copysign(y.round()) + x.copysign(-1) + y.round().signbit(),
    "stacking": lambda x, y: (torch.vstack([x, y]), torch.hstack([x[0, 0, 0, 0], y[0, 0, 0, 0]]), torch.dstack([x, y])),
}
STEPPED = {
    "uneven maximum": lambda x, y: F.adaptive_max_pool3d(x, 3),
    "unpooling": _unpooled,
    "dilated and strided": lambda x, y: F.conv_transpose3d(x, torch.ones(4, 2, 3, 3, 3).to(x), None, 2, dilation=2),
    "fourier": lambda x, y: torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(y).conj()),
    "inverse": lambda x, y: torch.linalg.inv(x[..., :3, :3] + 9 * torch.eye(3, device=x.device)),
    "medians": lambda x, y: (x - x.median()).median(-1),
    "long sort": lambda x, y: torch.cat([x, y, x + y]).flatten().sort().values,
    "adding scatter": lambda x, y: x.scatter_add(1, (y > 0).long(), y),
    "short integers": lambda x, y: (9 * x).short() + 3,
    "powers of integers": lambda x, y: 3 ** (2 * x).long(),
    "bytes": lambda x, y: x.argmax(1).byte()[:, None] * 2,
    "foreground": lambda x, y: x - x[y > 0].mean(),
    "of constants": lambda x, y: x * torch.arange(1.0, 9.0, device=x.device).lgamma(),
}


def has_steps(model):
    return Path(record(model).plans[0]).read_bytes().startswith(steps.MAGIC)


@pytest.mark.parametrize("formulas", [SPELLED_OUT, STEPPED], ids=["spelled out", "stepped"])
def test_they_give_pytorchs_results(hook, formulas):
    model = hook(Formulas(formulas))
    for _ in range(2):
        check(model, rand(2, 4, 4, 6, 8), rand(2, 4, 4, 6, 8))
    assert has_steps(model) == (formulas is STEPPED)


def test_tensorrt_builds_all_that_is_left_to_it():
    pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")
    from monai_trt.backends.tensorrt.build import build_engine, building
    from monai_trt.backends.tensorrt.workarounds import for_tensorrt

    graph, _ = export(Formulas(SPELLED_OUT | STEPPED), {name: rand(2, 4, 4, 6, 8) for name in "xy"}, "fp16")
    parts = [part for part in partition(graph.model, is_step) if isinstance(part, ir.Model)]
    with building():
        plans = [build_engine(for_tensorrt(part), "fp16", (), {}, Log(None, "net")) for part in parts]
    assert {plan[1:4] for plan in plans} == {b"trt"}


def test_averages_over_windows_of_random_sizes(hook):
    draw = random.Random(0).randint
    cases = [([draw(1, 13) for _ in range(3)], [draw(1, 9) for _ in range(3)]) for _ in range(8)]
    formulas = {
        f"{lengths} to {sizes}": lambda x, y, lengths=lengths, sizes=sizes: (
            F.adaptive_avg_pool3d(x[..., : lengths[0], : lengths[1], : lengths[2]], sizes),
            F.adaptive_avg_pool2d(y[0, 0, :, : lengths[0], : lengths[1]], sizes[:2]),
        )
        for lengths, sizes in cases
    }
    check(hook(Formulas(formulas), verify=False), rand(1, 2, 13, 13, 13), rand(1, 2, 13, 13, 13))


def test_pooling_with_ceil_mode_and_random_windows(hook):
    draw, formulas = random.Random(0).randint, {}
    for pool, extra in [(F.max_pool2d, 1), (F.avg_pool2d, True), (F.avg_pool2d, False)] * 4:
        windows = (kernel := draw(2, 5)), draw(2, 5), draw(0, kernel // 2)
        given = (*windows, extra, True) if pool is F.max_pool2d else (*windows, True, extra)
        formulas[f"{pool.__name__}{given}"] = lambda x, y, pool=pool, given=given: (pool(x, *given), pool(y, *given))
    check(model := hook(Formulas(formulas), verify=False), rand(1, 2, 8, 9), rand(2, 5, 7))
    assert not has_steps(model)


@pytest.mark.parametrize("pool", [F.avg_pool3d, F.max_pool3d])
def test_pooling_single_voxels_is_a_slice(hook, pool):
    settings = [{"stride": stride, "ceil_mode": up} for stride in (1, 2, (3, 1, 4)) for up in (False, True)]
    formulas = {str(each): lambda x, y, each=each: pool(x + y, 1, **each) for each in settings}
    inputs = {name: rand(2, 4, 5, 6, 7) for name in "xy"}
    check(hook(Formulas(formulas)), *inputs.values())
    assert not any("Pool" in node.op_type for node in export(Formulas(formulas), inputs, "fp16")[0].model.graph)


def _around_a_median(self, x, y):
    early = self.linear(y).sin()
    middle = early.median(1, keepdim=True).values + self.linear(x)
    return early, torch.cdist(middle, self.linear.weight, p=1).reshape(x.shape[0], 2, 2), middle.cummax(1)


def test_a_plan_with_steps_takes_ranges_hoisting_and_new_weights(hook):
    model = hook(Net(_around_a_median), dynamic_batchsize=[1, 2, 5], hoist=["y"])
    for batch in (2, 5, 1):
        check(model, rand(batch, 4), rand(batch, 4))
    assert record(model).builds == 1
    model.linear.reset_parameters()
    check(model, rand(), rand())
    assert record(model).refits == 1


def test_it_can_be_loaded_but_not_saved_as_a_standard_file(hook, tmp_path):
    model, inputs = hook(Net(_around_a_median)), (rand(), rand())
    expected = check(model, *inputs)
    assert_same(load(record(model).plans[0])(*inputs)[:2], expected[:2])
    with pytest.raises(ExportError, match="cannot hold aten_"):
        save(model, tmp_path / "net.onnx", *inputs)


@torch.library.custom_op("monai_trt_tests::wave", mutates_args=())
def _wave(x: torch.Tensor, rate: float) -> torch.Tensor:
    return (rate * x).sin()


_wave.register_fake(lambda x, rate: torch.empty_like(x))


def test_a_users_own_operator(hook):
    check(model := hook(Net(lambda self, x: self.linear(_wave(self.linear(x), 3.0)))), rand())
    assert has_steps(model)


def _cumulative(self, x):
    return self.linear(x).cumsum(1).sin()


def test_an_operator_that_the_backend_refuses_becomes_a_step(hook, monkeypatch, caplog):
    backend = type(choose_backend("auto", DEVICE))

    def refusing(self, model, *rest, build=backend.build):
        if any(node.op_type == "Sin" for node in model.graph):
            raise BuildError("There is no kernel for it.")
        return build(self, model, *rest)

    monkeypatch.setattr(backend, "build", refusing)
    model = hook(Net(_cumulative), dynamic_batchsize=[1, 2, 5])
    for batch in 2, 5:
        check(model, rand(batch, 4))
    assert has_steps(model) and record(model).builds == 1
    assert "with /aten.sin.default in PyTorch, which is slower" in warnings_in(caplog)[0]


def test_an_operator_that_fails_only_as_it_runs_becomes_a_step(hook):
    """ONNX Runtime loads an output padding beyond the stride, and then refuses it."""
    check(model := hook(nn.ConvTranspose2d(2, 2, 2, stride=2, output_padding=3, dilation=4)), rand(1, 2, 3, 3))
    assert has_steps(model)


def test_an_operator_that_the_backend_gets_wrong_becomes_a_step(hook, monkeypatch, caplog):
    backend = type(choose_backend("auto", DEVICE))

    def reversing(self, model, *rest, build=backend.build):
        for node in (model := model.clone()).graph:
            if node.op_type == "CumSum":
                node.attributes["reverse"] = ir.AttrInt64("reverse", 1)
        return build(self, model, *rest)

    monkeypatch.setattr(backend, "build", reversing)
    check(model := hook(Net(_cumulative)), rand())
    assert has_steps(model) and "with unusual operators in PyTorch" in warnings_in(caplog)[0]


@needs_gpu
def test_grouped_convolutions_in_bf16(hook):
    layers = nn.Conv3d(1, 4, 3), nn.Conv3d(4, 4, 3, groups=4), nn.ConvTranspose3d(4, 4, 3, 2, 1, groups=4)
    model = hook(nn.Sequential(*layers, nn.Conv3d(4, 2, 1)).to(DEVICE), precision="bf16")
    check(model, rand(1, 1, 16, 16, 16), _tolerance=5e-2)
