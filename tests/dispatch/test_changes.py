"""Changes of anything but weights, between calls and during a build."""

from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.networks.nets import DynUNet
from torch import nn

from monai_trt import ExportError, trt_compile
from monai_trt.reporting import Announcement
from tests.helpers import DEVICE, Net, assert_same, check, rand, record, unhooked, warnings_in

SETTINGS = SimpleNamespace(gain=1.0, epoch=0)
SHIFT = 0.0


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def everything():
    captured = {"gain": 1.0}

    class Everything(nn.Module):
        inherited = 1.0

        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.linear, self.act = nn.Linear(4, 4), nn.LeakyReLU()
            self.threshold, self.gains, self.array = 0.1, [1.0], np.ones(1)
            self.config, self.slotted, self.wrapped = SimpleNamespace(gain=1.0), Slotted(), UserDict(gain=1.0)
            self.captured, self.step, self.trainer = captured, 0, SimpleNamespace(losses=[])

        def last(self, x):
            return x

        def forward(self, x):
            gains = [*self.gains, float(self.array[0]), self.config.gain, self.slotted.gain, self.wrapped["gain"]]
            gains += [self.inherited, captured["gain"], SETTINGS.gain, getattr(self, "optional", 1.0)]
            return self.last(self.act(self.linear(x) - self.threshold) * sum(gains) + SHIFT).tanh()

    return Everything()


CHANGES = {
    "attribute": lambda m: patch.object(m, "threshold", 0.9),
    "library layer": lambda m: patch.object(m.act, "negative_slope", 0.5),
    "helper": lambda m: patch.object(m.config, "gain", -5.0),
    "slot": lambda m: patch.object(m.slotted, "gain", -5.0),
    "mapping": lambda m: patch.dict(m.wrapped, gain=-5.0),
    "closure": lambda m: patch.dict(m.captured, gain=-5.0),
    "new attribute": lambda m: patch.object(m, "optional", -5.0, create=True),
    "class attribute": lambda m: patch.object(type(m), "inherited", -5.0),
    "method": lambda m: patch.object(type(m), "last", lambda self, x: -x),
    "child's forward": lambda m: patch.object(m.act, "forward", torch.cos),
    "global": lambda m: patch.dict(globals(), SHIFT=1.0),
    "global object": lambda m: patch.object(SETTINGS, "gain", -5.0),
    "library function": lambda m: patch.object(F, "leaky_relu", lambda x, *_: x.abs()),
    "library method": lambda m: patch.object(nn.LeakyReLU, "forward", lambda self, x: x.abs()),
    "tensor method": lambda m: patch.object(torch.Tensor, "tanh", lambda x: x.cos()),
}


def right(model, x):
    before = record(model).engine_calls
    with torch.no_grad():
        assert_same(result := model(x), model.orig_forward(x))
    assert record(model).engine_calls == before + 1
    return result


def test_each_change_is_noticed_and_switching_back_finds_the_engine(hook):
    model, x = hook(everything(), max_engines=2), rand(16, 4)
    first = right(model, x)
    for count, (name, change) in enumerate(CHANGES.items(), 2):
        with change(model):
            assert not torch.allclose(right(model, x), first), name
        assert torch.equal(right(model, x), first), name
        assert (name, record(model).builds, record(model).loads) == (name, count, 0)


def test_a_list_or_an_array_that_changes_in_place(hook):
    model, x = hook(everything()), rand(16, 4)
    results = [right(model, x)]
    for change in (lambda: model.gains.append(-5.0), model.gains.reverse, lambda: model.array.fill(-3)):
        change()
        results.append(right(model, x))
    assert len({float(result.sum()) for result in results}) >= 3 and record(model).builds == 4


def test_what_forward_does_not_read_builds_nothing(hook, monkeypatch):
    model = hook(everything())
    for step in range(4):
        model.step, model.threshold, model.latest = step, float("0.1"), rand()
        model.trainer.losses.append(step)
        monkeypatch.setattr(SETTINGS, "epoch", step)
        right(model, rand(16, 4))
    assert (record(model).builds, record(model).loads) == (1, 0)


def test_an_attribute_under_a_computed_name(hook):
    model = Net(lambda self, x: self.linear(x) * getattr(self.config, f"gain_{x.ndim}"))
    model.config = SimpleNamespace(gain_2=1)
    hook(model)
    for model.config.gain_2 in (1, 2):
        check(model, rand())


def test_what_forward_overwrites_builds_nothing(hook):
    network = DynUNet(2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[2] * 4, deep_supervision=True)
    model = hook(network)
    for _ in range(3):
        right(model, rand(1, 1, 32, 32))
    assert record(model).builds == 1


def test_a_wrapper_around_the_hook_is_no_change(hook):
    model, x = hook(Net()), rand()
    before, inner = check(model, x), model.forward
    model.forward = lambda x: inner(x) + 1
    assert torch.equal(model(x), before + 1) and record(model).builds == 1


def test_an_attribute_that_never_rests_is_pointed_out(hook, caplog):
    model = hook(Net(lambda self, x: self.linear(x) * self.gain))
    for model.gain in range(1, 5):
        check(model, rand())
    assert len(warnings_in(caplog)) == 1 and "as an argument" in warnings_in(caplog)[0]


def test_a_failure_is_tried_again_once_an_attribute_has_changed(hook):
    model = Net(lambda self, x: self.linear(x) + (torch.rand_like(x) if self.noisy else 0))
    model.noisy = True
    with pytest.raises(ExportError):
        hook(model)(rand())
    model.noisy = False
    check(model, rand())


def test_a_patched_library_function_is_in_the_key(hook):
    check(hook(everything()), rand())
    with CHANGES["library function"](None):
        check(patched := hook(everything()), rand())
    check(plain := hook(everything()), rand())
    assert (record(patched).builds, record(plain).builds) == (1, 0)


class Meddler:
    """Acts in the middle of a build, as another thread may."""

    def __init__(self, **actions):
        self.actions = actions

    def info(self, message):
        if isinstance(message, Announcement):
            self.actions.pop(message.stage, lambda: None)()


def _scale(model, factor):
    return lambda: model.linear.weight.data.mul_(factor)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    "actions",
    [
        lambda m: {"export": _scale(m, 2)},
        lambda m: {"build": _scale(m, 2)},
        lambda m: {"export": _scale(m, 2), "build": _scale(m, 0.5)},
        lambda m: {"build": lambda: setattr(m, "threshold", 0.9)},
        lambda m: {"build": lambda: setattr(SETTINGS, "gain", -5.0)},
    ],
)
def test_a_change_during_a_build_leaves_no_wrong_plan(base, monkeypatch, actions, verify):
    monkeypatch.setattr(SETTINGS, "gain", 1.0)
    model, x, args = everything().to(DEVICE).eval(), rand(16, 4), {"precision": "fp32", "verify": verify}
    meddler = Meddler(**actions(model))
    right(trt_compile(model, base, args, logger=meddler), x)
    assert not meddler.actions
    right(again := trt_compile(unhooked(model), base, args), x)
    assert record(again).builds == 0
    SETTINGS.gain = 1.0
    right(trt_compile(everything().to(DEVICE).eval(), base, args), x)
