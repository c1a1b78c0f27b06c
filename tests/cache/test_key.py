import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from monai_trt.contents import Contents
from tests.helpers import Net, check, rand, record

GAIN = 2


def _with_gain(config, gain):
    config.gain = gain
    return config


def seeded(function=None, **attributes):
    torch.manual_seed(0)
    model = Net(function)
    vars(model).update(attributes)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: [("a", {"b": n})],
        lambda n: {n},
        lambda n: np.arange(2000) == n,
        lambda n: torch.tensor([n], dtype=torch.bfloat16),
        lambda n: SimpleNamespace(inner=SimpleNamespace(gain=n)),
        lambda n: [torch.relu, torch.tanh][n],
        lambda n: [lambda x: x + 1, lambda x: x + 2][n],
        lambda n: [True, 1][n],
        lambda n: [torch.nn.functional.max_pool1d, torch.nn.functional.adaptive_max_pool1d][n],
        lambda n: _with_gain(type("Config", (dict,), {})(), n),
        lambda n: _with_gain(type("Config", (), {"__slots__": ("gain",)})(), n),
    ],
)
def test_attributes_are_in_the_key(make):
    first, again, other = (Contents(seeded(setting=make(n))).digest() for n in (0, 0, 1))
    assert first == again != other


def test_a_global_is_in_the_key(hook, monkeypatch):
    def forward(self, x):
        return self.linear(x) * GAIN

    for gain, builds in [(2, 1), (3, 1), (2, 0)]:
        monkeypatch.setitem(globals(), "GAIN", gain)
        check(model := hook(seeded(forward)), rand())
        assert record(model).builds == builds


def test_a_closure_is_in_the_key(hook):
    def scaled_by(settings):
        return seeded(lambda self, x: self.linear(x) * settings["gain"])

    for gain, builds in [(2, 1), (3, 1), (2, 0)]:
        check(model := hook(scaled_by({"gain": gain})), rand())
        assert record(model).builds == builds


def test_an_edited_source_file_is_in_the_key(hook, tmp_path, monkeypatch):
    def forward(self, x):
        import edited_helper

        return edited_helper.shift(self.linear(x))

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for shift, builds in [(1, 1), (2, 1), (2, 0)]:
        (tmp_path / "edited_helper.py").write_text(f"def shift(x):\n    return x + {shift}\n")
        sys.modules.pop("edited_helper", None)
        importlib.invalidate_caches()
        check(model := hook(seeded(forward)), rand())
        assert record(model).builds == builds
