"""Windows of air. The engines here are wrong on them, as those of networks with instance norms are on a GPU."""

import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from torch import nn

from monai_trt.backends import choose_backend
from monai_trt.dispatch import kept_answers
from tests.helpers import DEVICE, Net, assert_same, check, rand, record, unhooked, warnings_in


def lossy(self, x):
    is_air = (x.amax((1, 2, 3), keepdim=True) == x.amin((1, 2, 3), keepdim=True)).to(x)
    return self.linear(x) + (is_air if isinstance(self.linear.weight, torch._subclasses.FakeTensor) else 0)


def air(level=0.0, batch=1):
    return torch.full((batch, 1, 4, 4), level, device=DEVICE)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def runs(monkeypatch):
    made, run = [], kept_answers.KeptAnswers._run
    monkeypatch.setattr(kept_answers.KeptAnswers, "_run", lambda *args: (made.append(1), run(*args))[1])
    return made


@pytest.mark.parametrize(
    ("level", "batch", "is_air_first"), [(0, 1, True), (-1, 1, False), (-1, 4, True), (0, 4, False)]
)
def test_a_ct_needs_one_build_and_no_warning(hook, monkeypatch, caplog, runs, level, batch, is_air_first):
    monkeypatch.setattr(type(choose_backend("auto", DEVICE)), "precision", lambda self, wanted: wanted)
    scan = torch.full((1, 1, 32, 16), float(level), device=DEVICE)
    scan[..., 12:24, 4:] = rand(12, 12)
    scan[..., 20:24, :] = rand(4, 16)
    scan = scan if is_air_first else scan.roll(-12, 2).flip(3)
    model = hook(Net(lossy), precision="tf32")
    for each, builds in (model, 1), (hook(unhooked(model), precision="tf32"), 0):
        runs.clear()
        results = [sliding_window_inference(scan, [4, 4], batch, run, 0) for run in (each, each.orig_forward)]
        assert_same(*results, 5e-3)
        status = record(each)
        assert (status.builds, status.fallback_calls, status.precision) == (builds, 0, "tf32")
        assert (status.engine_calls, status.constant_calls) == {1: (10, 22), 4: (3, 5)}[batch]
        assert len(runs) <= {1: 1, 4: 1}[batch]
    assert not warnings_in(caplog)


def test_an_engine_that_passes_on_air_answers_it(hook, runs):
    check(model := hook(Net()), rand(2, 1, 4, 4))
    check(model, air(batch=2)), check(model, torch.cat([air(), rand(1, 1, 4, 4)]))
    assert not runs


def test_a_kept_answer_is_a_copy_and_follows_the_values_and_the_model(hook, runs):
    model = hook(Net(lambda self, x, gain: {"y": lossy(self, x) * gain * self.settings["gain"]}))
    model.settings, level, gain = {"gain": 1}, [1.0], torch.ones(1, device=DEVICE)
    check(model, rand(1, 1, 4, 4), gain)
    changes = [lambda: level.insert(0, 1.0000001), lambda: gain.add_(1), lambda: model.settings.update(gain=2)]
    for change in (list, *changes, lambda: model.linear.bias.data.add_(1)):
        change(), runs.clear()
        for _ in range(4):
            check(model, air(level[0]), gain, _engines=0, _tolerance=0)["y"].zero_()
        assert len(runs) == 1
    assert record(model).builds == 3  # for each new state of the model


EFFECTS = {
    "a note": lambda self, x: setattr(self, "last", x + 1) or lossy(self, x),
    "a write": lambda self, x: lossy(self, x.add_(1)),
}


@pytest.mark.parametrize("kind", EFFECTS)
def test_no_answer_is_kept_where_forward_has_effects(hook, runs, kind):
    model = hook(Net(EFFECTS[kind]))
    for _ in range(5):
        model(air())
    assert len(runs) == 5


def test_gradients_and_metadata_come_from_pytorch(hook):
    model = hook(Net(lossy))
    for scale in (1, 2, 3):
        check(model, MetaTensor(air(), torch.eye(4) * scale), _engines=0), check(model, air(), _engines=0)
    with torch.enable_grad():
        assert all(model(air()).requires_grad for _ in range(3))


def test_the_kept_answers_are_bounded(hook, runs, monkeypatch):
    check(model := hook(Net(lossy)), rand(1, 1, 4, 4))
    for most, count in (2**28, 3), (0, 5):
        monkeypatch.setattr(kept_answers, "_MOST_BYTES", most), runs.clear()
        for level in (1, 2, 3, 3, 1, 2):
            check(model, air(level + count * 10.0), _engines=0)
        assert len(runs) == count


def test_windows_that_depend_on_each_other_are_not_answered_apart(hook):
    model = Net(lambda self, x: self.norm(lossy(self, x)))
    model.norm = nn.BatchNorm2d(1, track_running_stats=False)
    check(hook(model), rand(2, 1, 4, 4))
    check(model, torch.cat([air(), rand(1, 1, 4, 4)]), _engines=0)


@pytest.mark.parametrize(("extreme", "level"), [(torch.min, -9.0), (torch.max, 9.0)])
def test_nor_are_those_that_share_an_extreme_of_the_batch(hook, extreme, level):
    model, edge = hook(Net(lambda self, x: lossy(self, x - extreme(x)))), rand(1, 1, 4, 4)
    edge[..., 0] = level
    check(model, torch.cat([edge, edge]))
    for window in edge, rand(1, 1, 4, 4):
        check(model, torch.cat([air(level), window]), _engines=0)


def test_a_warm_up_on_a_constant_input_builds(hook):
    check(model := hook(Net()), air())
    assert record(model).builds == 1
    check(model, air()), check(model, rand(1, 1, 4, 4))
    assert record(model).builds == 1
