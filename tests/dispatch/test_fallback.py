import logging
import random

import pytest
import torch
from torch import nn

from monai_trt import ExportError, TrtCompileError, prepare, status, uncompile
from monai_trt.backends import choose_backend
from monai_trt.dispatch.parts import parts_of
from tests.helpers import DEVICE, Net, assert_same, check, needs_gpu, rand, record, unhooked, warnings_in

PARTS = {
    "NumPy": lambda self, x: self.linear(torch.as_tensor(x.detach().cpu().numpy() * 2, device=x.device)),
    "depends on a tensor's values": lambda self, x: self.linear(x if x.sum() > 0 else -x),
}


class Chain(nn.Module):
    def __init__(self, odd):
        super().__init__()
        self.stem, self.activation, self.blocks = Net(), nn.ReLU(), nn.ModuleList([Net(odd), Net()])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](self.activation(self.stem(x))))


def test_lone_activations_are_no_parts():
    model = nn.Sequential(nn.ReLU(), nn.PReLU(), nn.MaxPool1d(2), nn.Linear(2, 2))
    assert [name for name, _ in parts_of(model)] == ["3"]


@pytest.mark.parametrize("cause", PARTS)
def test_the_rest_runs_in_engines(hook, caplog, cause):
    model = hook(Chain(PARTS[cause]), fallback=True)
    check(model, rand(), _engines=3)
    states = {record.name: record.state for record in status(model)}
    assert states == {
        "": "fallback",
        "stem": "engine",
        "blocks.0": "fallback",
        "blocks.0.linear": "engine",
        "blocks.1": "engine",
    }
    assert cause in record(model, "blocks.0").reason and len(warnings_in(caplog)) == 2

    caplog.clear()
    with caplog.at_level(logging.INFO, "monai_trt"):
        check(model, rand(), _engines=3)
    assert not caplog.records
    assert not status(uncompile(model))


@pytest.mark.parametrize("cause", PARTS)
def test_without_fallback_the_error_names_the_part(hook, cause):
    with pytest.raises(ExportError, match=f"(?s)blocks.0.*{cause}.*fallback=True"):
        hook(Chain(PARTS[cause]))(rand())


def test_side_effects_happen_once_and_the_failure_is_tried_once(hook, caplog):
    model = Net(lambda self, x: self.linear(x) + self.total.add_(1) + torch.rand_like(x) + random.random())
    model.register_buffer("total", torch.zeros(4))
    copied, x = unhooked(hook(model, fallback=True)), rand()
    with caplog.at_level(logging.INFO, "monai_trt"):
        for seed in range(3):
            assert_same(*[(random.seed(seed), torch.manual_seed(seed), module(x))[2] for module in (model, copied)])
    assert caplog.text.count("Exporting Net") == 1 and record(model, "linear").engine_calls == 3


@pytest.mark.parametrize("start", [prepare, lambda model, x: model(x)], ids=["prepare", "first call"])
@pytest.mark.parametrize("verify", [True, False])
def test_no_engine_is_loaded_while_another_builds(hook, monkeypatch, start, verify):
    model = hook(Chain(PARTS["NumPy"]), fallback=True, verify=verify)
    backend = type(choose_backend("auto", DEVICE))
    build, loaded = backend.build, []

    def spy(*args):
        loaded.append(sum(m._trt_compiler.engine is not None for m in model.modules() if hasattr(m, "_trt_compiler")))
        return build(*args)

    monkeypatch.setattr(backend, "build", spy)
    with torch.no_grad():
        start(model, rand())
    assert loaded == [0, 0, 0]
    assert model.stem._trt_compiler.engine and model.blocks[0].linear._trt_compiler.engine
    check(model, rand(), _engines=3)
    assert len(loaded) == 3


def test_a_part_that_returns_a_view_stays_in_pytorch(hook):
    def forward(self, x):
        y = self.linear(x if x.sum() > 0 else -x)
        self.flatten(y).mul_(2)
        return y

    model = Net(forward)
    model.flatten = nn.Sequential(nn.Flatten(0))
    check(hook(model, fallback=True), rand())
    assert "view" in record(model, "flatten").reason


def test_prepare_finds_every_shape_of_a_submodule(hook):
    model = Net(lambda self, x, function: [self.linear(x), self.linear(function(x))])
    assert prepare(hook(model, "linear"), rand(), function=lambda x: x[0]) is None
    assert (record(model, "linear").builds, record(model, "linear").engine_calls) == (2, 0)
    check(model, rand(), lambda x: x[0], _engines=2)
    assert record(model, "linear").builds == 2


def test_prepare_needs_a_hook():
    with pytest.raises(TrtCompileError, match="trt_compile"):
        prepare(Net(), rand())


@needs_gpu
def test_an_op_that_tensorrt_lacks_needs_no_fallback(hook):
    def forward(self, x):
        return self.linear(x) * torch.linalg.det(x)

    check(hook(Chain(forward)), rand(4, 4))
