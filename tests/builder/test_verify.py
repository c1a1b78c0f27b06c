import time

import pytest
import torch

from monai_trt import VerifyError, prepare
from monai_trt.builder.agreement import relative_error
from monai_trt.runtime.overflow import OverflowWatch
from monai_trt.runtime.runner import Runner
from tests.helpers import DEVICE, Net, check, rand, record, unhooked, warnings_in


def is_real(x):
    return type(x) is torch.Tensor


def skewed(error):
    """A model whose export differs from it, as after a bug in an exporter or a backend."""
    return Net(lambda self, x: {"good": x + 1, "bad": self.linear(x) + (0 if is_real(x) else x * error)})


@pytest.mark.parametrize(("error", "text"), [(0.5, r"error 0\.\d+|error \d"), (float("nan"), "NaN")])
def test_a_miss_is_named_and_not_cached(hook, tmp_path, error, text):
    model = hook(skewed(error))
    with pytest.raises(VerifyError, match=rf"\[bad\].*({text}).*tolerance .*Try"):
        model(rand())
    assert not list(tmp_path.glob("*.plan")) and record(model).engine_calls == 0


def test_the_tolerance_decides(hook):
    check(hook(skewed(0.01), tolerance=0.1), rand(), _tolerance=0.1)


def test_a_fine_tolerance_is_checked_against_fp32(hook):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check(model := hook(Net(lambda self, x: self.linear(x).float()), tolerance=1e-5), rand(), _tolerance=5e-2)
        assert record(model).error < 1e-5
        with pytest.raises(VerifyError):
            hook(skewed(0.01), tolerance=1e-3)(rand())


def test_a_check_on_air_is_repeated_even_by_another_process(hook, tmp_path):
    model = hook(skewed(0.5))
    check(model, torch.zeros(2, 4, device=DEVICE))
    restarted = hook(unhooked(model))
    for each in (restarted, model):
        with pytest.raises(VerifyError):
            each(rand())
    assert not list(tmp_path.glob("*.json"))


REAL_CALLS = []


def _noting(self, x):
    if is_real(x):
        REAL_CALLS.append(x.shape)
    return self.linear(x)


def test_a_confirmed_check_is_repeated_only_once_for_each_load(hook):
    model = hook(Net(_noting))
    model(torch.ones(2, 4, device=DEVICE))
    REAL_CALLS.clear()
    model(x := rand()), model(x.flip(0))
    assert len(REAL_CALLS) == 1
    again = hook(unhooked(model))
    again(-x), again(x), again(torch.ones_like(x))
    assert len(REAL_CALLS) == 2 and (record(model).builds, record(again).builds) == (1, 0)


def _dawdling(self, x):
    time.sleep(0.05 * is_real(x))
    return self.linear(x)


def test_the_speedup_is_measured_and_kept(hook, caplog, steady_times):
    check(model := hook(Net(_dawdling)), x := rand())
    check(restarted := hook(unhooked(model)), x)
    assert record(restarted).speedup == record(model).speedup > 1 and not warnings_in(caplog)
    check(unverified := hook(Net(), verify=False), x)
    assert record(unverified).speedup is None


def test_a_clearly_slower_engine_is_warned_of_once(hook, caplog, monkeypatch, steady_times):
    compute = Runner.compute
    monkeypatch.setattr(Runner, "compute", lambda *args: time.sleep(0.05) or compute(*args))
    model = hook(Net())
    check(model, rand()), check(model, rand(3, 4))
    assert record(model).speedup < 1 and len(warnings_in(caplog)) == 1 and "uncompile" in warnings_in(caplog)[0]


def test_without_verify_the_model_never_sees_data(hook):
    REAL_CALLS.clear()
    model, x = hook(torch.nn.Sequential(Net(_noting), Net(_noting)), ["0", "1"], verify=False), rand()
    with torch.no_grad():
        with torch.autocast(DEVICE.type):
            prepare(model, x)
            assert record(model, "1").builds == 1
            model(x)
        model(x)
    assert REAL_CALLS == [] and record(model, "1").error is None
    check(model, x, _engines=2)


def test_a_reference_that_runs_out_of_memory_verifies_nothing(hook, tmp_path):
    def forward(self, x):
        if is_real(x):
            torch.empty(2**50, device=x.device)
        return self.linear(x)

    model = hook(Net(forward))
    with pytest.raises(VerifyError, match=r"out of memory.*verify=False"):
        model(rand())
    assert record(model).error is None and not list(tmp_path.glob("*.plan"))


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([0.3, 0.4], [0.0, 0.0], 0.5),
        ([-torch.inf, 1.0], [-torch.inf, 2.0], 0.5),
        ([torch.inf, 1.0], [1.0, 1.0], torch.inf),
        ([], [], 0.0),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(torch.tensor(actual), torch.tensor(expected)) == pytest.approx(error)


def test_overflow_is_reported_by_the_next_call():
    watch, finite = OverflowWatch(), torch.full((9,), 6e4, dtype=torch.float16, device=DEVICE)
    assert [watch.submit([finite, output]) for output in (finite, finite * 2, finite, finite)] == [
        False,
        False,
        True,
        False,
    ]


def test_an_overflow_at_one_voxel_of_a_large_image_is_reported():
    watch, image = OverflowWatch(), torch.ones(1, 20, 128, 128, 128, dtype=torch.float16, device=DEVICE)
    assert not watch.submit([image])
    image[0, :, 77, 5, 101] = torch.nan
    assert not watch.submit([image]) and watch.collect()
