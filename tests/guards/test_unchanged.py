"""A loop of ours checks a module once, unless a user's code runs between its calls."""

import pytest
import torch

from monai_trt.guards.unchanged import unchanged
from monai_trt.guards.weights import Weights
from tests.helpers import Net, assert_same, check, rand, record, unhooked


@pytest.fixture
def model(hook):
    check(model := hook(Net(lambda self, x, y: self.linear(x) + self.linear(y).tanh()), hoist=["y"]), rand(), rand())
    return model


@torch.no_grad()
def test_a_block_checks_once_and_the_next_sees_what_changed_between(model, monkeypatch):
    checks, queue_check, x, y = [], Weights.queue_check, rand(), rand()
    monkeypatch.setattr(Weights, "queue_check", lambda self: checks.append(self) or queue_check(self))
    for change in (lambda: None, y.data.neg_, model.linear.weight.data.neg_):
        change()
        with unchanged([model]):
            results = [model(x, y) for _ in range(3)]
            checks.clear()
            results.append(model(x, y))
        assert not checks
        assert_same(results, [unhooked(model)(x, y)] * 4)
    assert record(model).fallback_calls == 0


@torch.no_grad()
@pytest.mark.parametrize("way", ["hook", "parent"])
def test_a_users_code_between_the_calls_gets_every_check(model, way):
    def flip(*_):
        y.data.neg_()

    x, y, plain = rand(), rand(), unhooked(model)
    called = Net(lambda self, *inputs: flip() or model(*inputs)) if way == "parent" else model
    if way == "hook":
        model.register_forward_pre_hook(flip)
    with unchanged([called]):
        for _ in range(4):
            assert_same(called(x, y), plain(x, y))
    assert record(model).engine_calls == 5
