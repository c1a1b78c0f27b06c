"""A hooked network trains to the weights that it would reach unhooked, and is validated in engines."""

import gc
import weakref

import pytest
import torch
from monai.data import MetaTensor
from monai.networks.nets import DynUNet
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from tests.helpers import DEVICE, Net, assert_same, check, rand, record, unhooked, warnings_in


def gradients(model, loss, x):
    model.zero_grad()
    loss(model, x.clone()).backward()
    return [each.grad for each in model.parameters()]


def writing(self, x):
    return self.linear(x.mul_(2).clone()).tanh() + x.add_(self.linear.bias)


def second_order(model, x):
    first = torch.autograd.grad(model(x).square().sum(), list(model.parameters()), create_graph=True)
    return sum(each.square().sum() for each in first)


def in_another_mode(model, x):
    y = model.eval()(x)
    model.train()
    return y.square().sum()


def with_a_changed_attribute(model, x):
    model.gain = 2
    y = model(x)
    model.gain = 5
    return y.square().sum()


def with_its_input_reused(model, x):
    y = model(x)
    x.zero_()
    return y.square().sum()


def through_other_weights(model, x):
    return functional_call(model, {name: each * 2 for name, each in model.named_parameters()}, x).square().sum()


def under_autocast(model, x):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = model(x)
    return y.float().sum()


def squares(model, x):
    return model(x).square().sum()


CASES = {
    "plain": (None, squares),
    "an output written to": (None, lambda model, x: model(x).mul(1).mul_(2).square().sum()),
    "two calls": (None, lambda model, x: (model(x) * model(x * 0.9)).sum()),
    "an unused output": (lambda self, x: (self.linear(x), x * self.linear.bias), lambda m, x: m(x)[1].square().sum()),
    "a detached output": (lambda self, x: (y := self.linear(x), y.detach() * 2), lambda m, x: sum(m(x)).square().sum()),
    "a dict": (lambda self, x: {"a": self.linear(x), "b": x.argmax(1)}, lambda m, x: m(x)["a"].square().sum()),
    "a written input": (writing, lambda model, x: (model(x) * x).sum()),
    "a MetaTensor": (None, lambda model, x: squares(model, MetaTensor(x))),
    "second order": (None, second_order),
    "another mode": (lambda self, x: self.linear(x) * (3 if self.training else 1), in_another_mode),
    "a changed attribute": (lambda self, x: self.linear(x) * self.gain, with_a_changed_attribute),
    "a reused input": (lambda self, x: self.linear(x * 2), with_its_input_reused),
    "functional_call": (None, through_other_weights),
    "autocast": (None, under_autocast),
}


@pytest.mark.parametrize("case", CASES)
def test_backward_through_an_engine_gives_pytorchs_gradients(hook, case):
    forward, loss = CASES[case]
    model, x = hook(Net(forward)), rand(8, 4)
    assert_same(gradients(model, loss, x), gradients(unhooked(model), loss, x))
    assert record(model).engine_calls >= 1 and not record(model).fallback_calls


def test_a_tensors_own_hook_runs_once_and_frozen_weights_get_nothing(hook):
    model, x = hook(Net()), rand()
    model.linear.bias.requires_grad_(False)
    expected = gradients(unhooked(model), squares, x)
    model.linear.weight.register_hook(lambda gradient: 2 * gradient)
    assert_same(gradients(model, squares, x), [2 * expected[0], None])
    assert record(model).engine_calls == 1


def test_a_trainable_attribute_and_a_closure_get_gradients(hook):
    offset, x = rand(4).requires_grad_(), rand()
    model = Net(lambda self, x: x * self.gain + offset).requires_grad_(False)
    model.gain = rand(4).requires_grad_()
    hook(model)(x).sum().backward()
    assert_same([model.gain.grad, offset.grad], [x.sum(0), torch.full_like(offset, len(x))])
    assert record(model).engine_calls == 1


def test_weights_that_were_written_before_backward_are_refused_as_in_pytorch(hook):
    y = (model := hook(Net()))(rand())
    nn.init.ones_(model.linear.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(hook, reentrant):
    def loss(model, x):
        region = lambda x: model(x).exp() * model(x).sin()  # noqa: E731
        return checkpoint(region, x.requires_grad_(reentrant), use_reentrant=reentrant).sum()

    model, x = hook(Net()), rand()
    assert_same(gradients(model, loss, x), gradients(unhooked(model), loss, x))


def by_hand(model):
    with torch.no_grad():
        for each in model.parameters():
            each -= 0.1 * each.grad


@pytest.mark.parametrize("layer", [nn.Identity, lambda: nn.BatchNorm1d(4)], ids=["no modes", "batch norm"])
@pytest.mark.parametrize("step", [by_hand, lambda model: torch.optim.SGD(model.parameters(), 0.1).step()])
def test_training_runs_in_pytorch_and_validation_in_one_engine_at_a_time(hook, caplog, layer, step):
    model = hook(nn.Sequential(Net(), layer()))
    plain, engines = unhooked(model), []
    for _ in range(3):
        for x in rand(3, 8, 4):
            for each in (model, plain):
                gradients(each.train(), lambda model, x: (model(x) - x).square().mean(), x)
                step(each)
        check(model.eval(), rand(8, 4))
        engines.append(weakref.ref(model._trt_compiler.engine))
    gc.collect()
    assert [each() is not None for each in engines] == [False, False, True]
    assert_same(list(model.parameters()), list(plain.parameters()))
    assert record(model).refits == 2 and len(warnings_in(caplog)) == 1


def test_a_network_that_is_frozen_after_training_gets_engines_with_gradients_on(hook):
    gradients(model := hook(Net()), squares, x := rand())
    model(x)
    model.requires_grad_(False)(x)
    assert (record(model).engine_calls, record(model).fallback_calls) == (2, 1)


def _branches_in_training(self, x):
    y = self.linear(x)
    return -y if self.training and y.sum() > 0 else y


@pytest.mark.parametrize(
    ("make", "shape", "cause"),
    [
        (lambda: Net(_branches_in_training), (2, 4), "depends on a tensor's values"),
        (
            lambda: DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2] * 2, filters=[4, 8, 8], deep_supervision=True),
            (2, 1, 32, 32),
            "changes the attribute",
        ),
    ],
    ids=["a branch", "deep supervision"],
)
def test_what_only_training_does_needs_no_export(hook, caplog, make, shape, cause):
    twin = unhooked(model := hook(make()).train())
    for _ in range(2):
        assert_same(result := model(x := rand(*shape)), twin(x))
        result.square().mean().backward()
    (warning,) = warnings_in(caplog)
    assert cause in warning and "training mode" in warning
    with torch.no_grad():
        assert_same(model.eval()(x), twin.eval()(x))
    assert (record(model).engine_calls, record(model).fallback_calls) == (1, 2)
