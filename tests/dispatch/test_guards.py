import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.networks.layers import DropPath
from torch import nn

from monai_trt import ExportError, RunError
from tests.helpers import DEVICE, Net, assert_same, check, rand, record, unhooked, warnings_in


def _step(model, **options):
    model.orig_forward(rand()).sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.5, **options).step()


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(Net().state_dict()),
    "assigned state_dict": lambda m: m.load_state_dict(Net().to(DEVICE).state_dict(), assign=True),
    "optimiser": _step,
    "fused optimiser": lambda m: _step(m, fused=True),
    "in place": lambda m: m.linear.weight.detach()[0].add_(1),
    "new parameter": lambda m: setattr(m.linear, "bias", nn.Parameter(rand(4))),
    "no parameter": lambda m: setattr(m.linear, "bias", None),
    "new child": lambda m: setattr(m, "linear", nn.Linear(4, 4, device=DEVICE)),
    "new data": lambda m: setattr(m.linear.bias, "data", rand(4)),
    "through .data": lambda m: m.linear.weight.data[2, 1].add_(1),
    "through another tensor": lambda m: rand(0).set_(m.linear.bias.untyped_storage()).add_(1),
    "transposed data": lambda m: setattr(m.linear.weight, "data", m.linear.weight.data.t()),
    "shared memory": lambda m: m.share_memory().linear.bias.data.add_(1),
    "through bfloat16": lambda m: m.bfloat16().float(),
    "parametrised": lambda m: nn.utils.parametrize.register_parametrization(m.linear, "bias", nn.Softplus()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_noticed(hook, change):
    model, x = hook(Net()), rand()
    before = check(model, x)
    CHANGES[change](model)
    assert not torch.equal(check(model, x), before)
    kept = 1 if "optimiser" in change else 2
    assert len(model._trt_compiler._dispatcher.loaded.runners) == kept and record(model).builds == 2


def test_weights_that_torch_does_not_register(hook):
    model = Net(lambda self, x: self.hidden[0](x) + self.offset)
    model.hidden, model.offset = [nn.Linear(4, 4, device=DEVICE)], rand(4)
    check(hook(model), rand())
    for tensor in (model.hidden[0].bias, model.offset):
        tensor.detach().add_(1)
        check(model, rand())


def test_shared_weights_and_appended_children(hook):
    shared = Net()
    model = hook(nn.Sequential(shared, shared))
    check(model, rand())
    model.append(nn.Sigmoid())
    check(model, rand())


def test_a_single_value_of_a_large_weight(hook):
    model = hook(nn.Linear(4, 2**15))
    before = check(model, x := rand())
    model.bias.data[1] += 100
    assert (check(model, x) - before).max() > 99


def test_folds_that_are_loaded_under_inference_mode(hook):
    model, folds = hook(Net().double()), [Net().state_dict() for _ in range(2)]
    with torch.inference_mode():
        model.float()
        for fold in folds * 2:
            model.load_state_dict(fold)
            check(model, rand())
    assert record(model).builds == 2


def test_inference_mode(hook):
    with torch.inference_mode():
        model = hook(Net())
        check(model, rand())
    check(model, rand())
    assert record(model).builds == 1


def test_training_mode_alone_runs_an_engine_of_its_own(hook):
    model = Net(lambda self, x: self.drop(self.linear(x)) + self.linear.training)
    model.drop = nn.Dropout(0)
    hook(model)
    for mode in (True, False, True):
        check(model.train(mode), rand())
    assert record(model).builds == 2


@pytest.mark.parametrize(
    "layer",
    [nn.Dropout(0.5), nn.BatchNorm1d(4), DropPath(0.5), Net(lambda self, x: F.dropout(x, 0.5, self.training))],
    ids=["dropout", "batch norm", "drop path", "functional dropout"],
)
def test_training_behaviour_runs_in_pytorch(hook, caplog, layer):
    model, x = hook(nn.Sequential(Net(), layer)), rand(8, 4)
    check(model, x)
    copied = unhooked(model.train())
    for seed in range(2):
        results = [(torch.manual_seed(seed), module(x))[1] for module in (model, copied)]
        assert torch.equal(*results)
    assert (record(model).state, record(model).fallback_calls) == ("fallback", 2)
    assert len(warnings_in(caplog)) == 1 and ".eval()" in warnings_in(caplog)[0]
    assert_same(check(model.eval(), x), copied.eval()(x))


def test_an_input_that_requires_grad_gets_its_gradient(hook, caplog):
    model, x = hook(Net()), rand().requires_grad_()
    check(model, x)
    assert_same(torch.autograd.grad(model(x).sum(), x), torch.autograd.grad(model.orig_forward(x).sum(), x))
    assert "torch.no_grad()" in warnings_in(caplog)[0]


def test_a_conversion_is_noticed_while_the_old_weights_are_held(hook):
    model = hook(nn.Sequential(*(nn.Linear(4, 4) for _ in range(40))))
    check(model, rand())
    held = model.state_dict()
    check(model.bfloat16().float(), rand())
    assert record(model).builds == 2 and not torch.equal(held["0.bias"], model[0].bias)


def test_functional_call(hook):
    model, x, bias = hook(Net()), rand(), {"linear.bias": rand(4)}
    assert_same(*(torch.func.functional_call(module, bias, x) for module in (model, unhooked(model))))
    check(model, x)
    assert record(model).engine_calls == 2


def test_forward_hooks_on_children_are_run(hook, caplog):
    model, x = hook(Net()), rand()
    before = check(model, x)
    for register in (model.linear.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda module, args, result: result * 0):
            assert not model(x).any()
    assert "forward hooks" in warnings_in(caplog)[0]
    assert torch.equal(check(model, x), before)


def test_a_lazy_module(hook):
    model = hook(nn.Sequential(nn.LazyLinear(4)))
    model(rand())
    check(model, rand())


def test_writes_into_inputs_are_repeated(hook):
    model = hook(Net(lambda self, x, y: self.linear(x[0].add_(y[0]).relu_())))
    for _ in range(2):
        x, y = rand(), rand()
        expected_x = x.clone()
        assert_same(model(x, y), model.orig_forward(expected_x, y))
        assert_same(x, expected_x)
    assert record(model).engine_calls == 2
    with pytest.raises(RunError, match="shares memory"):
        model(x, x[:])


def _counts(self, x):
    self.count += 1
    return x * self.count


def _averages(self, x):
    self.last = self.linear(x) + getattr(self, "last", 0)
    return self.last


EFFECTS = {
    "writes into 'total'": lambda self, x: x + self.total.add_(1),
    "writes into 'linear.bias'": lambda self, x: x + self.linear.bias.data.mul_(2),
    "changes the attribute 'count'": _counts,
    "changes the attribute 'last'": _averages,
    "draws random numbers \\(": lambda self, x: x + torch.randn_like(x),
    "draws random numbers from Python": lambda self, x: x + random.random(),
    "or NumPy": lambda self, x: x + np.random.rand(),
    "changes a list": lambda self, x: self.linear(x) if isinstance(x, torch.Tensor) else x.pop(),
    "the shape of a tensor": lambda self, x: x.unsqueeze_(0),
    "shape of output_0 depends": lambda self, x: x[x > 0],
    "returns a value of type SymFloat": lambda self, x: (x, x.sum().item()),
}


@pytest.mark.parametrize("message", EFFECTS)
def test_effects_are_refused_and_nothing_is_changed(hook, message):
    model = Net(EFFECTS[message])
    model.count = 0
    model.register_buffer("total", torch.zeros(4))
    before = {key: value.clone() for key, value in hook(model).state_dict().items()}
    with pytest.raises(ExportError, match=message):
        model([rand()] if "list" in message else rand())
    assert_same(dict(model.state_dict()), before, tolerance=0)
    assert model.count == 0 and not hasattr(model, "last")


def test_the_least_recently_used_engine_is_unloaded(hook, caplog):
    model = hook(Net(), max_engines=2, dynamic=False)
    for batch in (1, 2, 1, 3, 1, 2):
        check(model, rand(batch, 4))
    assert (record(model).builds, record(model).loads) == (3, 1)
    assert len(warnings_in(caplog)) == 1 and "Raise max_engines" in warnings_in(caplog)[0]


def test_a_replica_of_data_parallel_runs_with_its_own_weights(hook, caplog):
    model, x = hook(Net()), rand()
    check(model, x)
    replica = model._replicate_for_data_parallel()
    replica.linear = other = nn.Linear(4, 4, device=DEVICE)
    assert torch.equal(replica(x), other(x).tanh())
    assert "DataParallel" in warnings_in(caplog)[0]
    check(model, x)
