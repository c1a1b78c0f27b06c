"""Each way in which forward() may come by a value. No engine is needed to see whether a plan would still hold."""

import argparse
import builtins
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import importlib
import logging
import operator
import os
import sys
import threading
import weakref
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch import nn

from monai_trt.guards.comparisons import Comparisons
from monai_trt.guards.recorder import Recorder
from monai_trt.guards.snapshot import Inventory, Snapshot
from tests.helpers import THREADS, Net

GAIN, TABLE, TENSOR, VARIABLE = 1, {"gain": 1, "epoch": 0}, torch.ones(2**15), contextvars.ContextVar("gain", default=1)


@dataclasses.dataclass
class Window:
    low: int = 0
    high: int = 1
    inherited = 1


def _matching(self):
    match self.window:
        case Window(low, high):
            return high - low


def _importing(self):
    from installed import SETTINGS

    return SETTINGS["gain"]


def _innermost(config):
    return config.a.a.a.a.a.a


@pytest.fixture
def model(monkeypatch, tmp_path):
    installed, source = ModuleType("installed"), "SETTINGS, GAIN = {'gain': 1}, 1\ndef gain(): return SETTINGS['gain']"
    installed.__file__ = str(tmp_path / "site-packages" / "installed.py")
    exec(compile(source, installed.__file__, "exec"), vars(installed))
    monkeypatch.setitem(sys.modules, "installed", installed)
    monkeypatch.setattr(builtins, "INJECTED", 1, raising=False)
    monkeypatch.setenv("GAIN", "1")
    monkeypatch.setitem(globals(), "TENSOR", TENSOR.clone())
    monkeypatch.setitem(globals(), "VARIABLE", contextvars.ContextVar("gain", default=1))

    model = Net(lambda self: self.read(self))
    model.config = functools.reduce(lambda inner, _: SimpleNamespace(a=inner), range(6), SimpleNamespace(gain=1))
    model.window, model.arguments, model.array = Window(), argparse.Namespace(gain=1), np.ones(2**15)
    model.package, model.function, model.dispatched = "installed", installed.gain, functools.singledispatch(lambda _: 1)
    model.shared, model.local, model.logger = ctypes.c_int(1), threading.local(), logging.getLogger(str(tmp_path))
    model.organ, model.atlas = enum.Enum("Organ", {"LIVER": [1]}).LIVER, MetaTensor(torch.ones(2))
    model.masked, model.row = np.ma.array([1, 2], mask=False), np.ones(1, [("gain", "f4")])[0]
    model.weak = weakref.WeakValueDictionary(arguments=model.arguments)
    return model


def _set(path, value=2):
    holder, _, name = path.rpartition(".")
    return lambda model: setattr(operator.attrgetter(holder)(model), name, value)


def _in_package(model):
    sys.modules["installed"].GAIN = sys.modules["installed"].SETTINGS["gain"] = 2


READS = {
    "deep in a config": (lambda m: _innermost(m.config).gain, _set("config.a.a.a.a.a.a.gain")),
    "a match statement": (_matching, _set("window.high")),
    "a format string": (lambda m: int("{0.high}".format(m.window)), _set("window.high")),  # noqa: UP030, UP032
    "attrgetter": (operator.attrgetter("window.high"), _set("window.high")),
    "asdict": (lambda m: sum(dataclasses.asdict(m.window).values()), _set("window.high")),
    "a copy": (lambda m: copy.deepcopy(m.window).high, _set("window.high")),
    "vars": (lambda m: vars(m.arguments)["gain"], _set("arguments.gain")),
    "past __getattribute__": (lambda m: object.__getattribute__(m.window, "high"), _set("window.high")),
    "a class": (operator.attrgetter("window.inherited"), lambda m: patch.object(Window, "inherited", 2).start()),
    "an installed function": (lambda m: m.function(), _in_package),
    "an import": (_importing, _in_package),
    "import_module": (lambda m: importlib.import_module(m.package).GAIN, _in_package),
    "sys.modules": (lambda m: sys.modules[m.package].GAIN, _in_package),
    "globals": (lambda m: globals()["GAIN"], lambda m: patch.dict(globals(), GAIN=2).start()),
    "a key": (lambda m: TABLE["gain"], lambda m: patch.dict(TABLE, gain=2).start()),
    "builtins": (lambda m: INJECTED, lambda m: setattr(builtins, "INJECTED", 2)),  # noqa: F821
    "getenv": (lambda m: int(os.getenv("GAIN")), lambda m: os.environ.update(GAIN="2")),
    "expandvars": (lambda m: os.path.expandvars("$GAIN"), lambda m: os.environ.pop("GAIN")),
    "one value of a tensor": (lambda m: TENSOR[777].item(), lambda m: TENSOR.numpy().put(777, 2)),
    "one value of an array": (lambda m: m.array[777], lambda m: m.array.put(777, 2)),
    "a tensor's attribute": (lambda m: getattr(m.linear.bias, "gain", 1), _set("linear.bias.gain")),
    "a gradient": (lambda m: m.linear.bias.grad is None, _set("linear.bias.grad", torch.ones(4))),
    "requires_grad": (lambda m: m.linear.bias.requires_grad, _set("linear.bias.requires_grad", False)),
    "memory of C": (lambda m: m.shared.value, _set("shared.value")),
    "a thread's own": (lambda m: getattr(m.local, "gain", 1), _set("local.gain")),
    "a context variable": (lambda m: VARIABLE.get(), lambda m: VARIABLE.set(2)),
    "singledispatch": (lambda m: m.dispatched(0), lambda m: m.dispatched.register(int, lambda _: 2)),
    "an enum's member": (lambda m: m.organ.value[0], lambda m: m.organ.value.insert(0, 2)),
    "an atlas's affine": (lambda m: m.atlas.affine.sum(), _set("atlas.affine", 2 * torch.eye(4))),
    "an array's mask": (lambda m: m.masked.sum(), lambda m: m.masked.mask.put(0, True)),
    "a table's row": (lambda m: m.row["gain"], lambda m: operator.setitem(m.row, "gain", 2)),
    "a weak dict": (lambda m: m.weak["arguments"].gain, _set("arguments.gain")),
    "a logger's level": (lambda m: m.logger.isEnabledFor(1), lambda m: m.logger.setLevel(1)),
}


def _watched(model, read):
    """A function that tells whether a plan from now would answer without a comparison."""
    model.read, comparisons = read, Comparisons()
    with (recorder := Recorder(model)).closely():
        model()
    assumed = Inventory(model).assumptions(recorder.reads())
    (first := Snapshot(model, [assumed], comparisons)).compared[assumed.reads].add("the plan")

    def was_compared():
        snapshot = first if first.is_current() else Snapshot(model, [assumed], comparisons)
        return bool(snapshot.holding and snapshot.compared[assumed.reads])

    return was_compared, first


@pytest.mark.parametrize("kind", READS)
def test_a_change_of_what_was_read_is_noticed(model, kind, request):
    request.addfinalizer(patch.stopall)
    read, change = READS[kind]
    before, (was_compared, _) = read(model), _watched(model, read)
    assert was_compared()
    change(model)
    assert read(model) != before and not was_compared()
    assert "__getattribute__" not in vars(nn.Module) | vars(Window) and type(sys.modules["installed"]) is ModuleType


@pytest.mark.parametrize(
    ("read", "outside"),
    [
        (lambda m: m.logger.warning(f"{m.window} {np.prod([2, 3])}"), None),
        (lambda m: os.path.exists("model.pt"), "posix.stat()"),
        (lambda m: THREADS.submit(int).result(), "Future.result()"),
        (lambda m: threading.get_ident(), "_thread.get_ident()"),
    ],
)
def test_only_what_may_answer_otherwise_each_time_is_outside(model, read, outside):
    model.read = read
    with (recorder := Recorder(model)).closely():
        model()
    assert recorder.outside == outside


def test_a_librarys_own_cache_is_not_watched(model):
    image = MetaTensor(torch.ones(2))
    _, first = _watched(model, lambda m: image + 1)
    MetaTensor.__torch_function__(lambda x: x.clone(), (MetaTensor,), (image,))
    assert first.is_current()


def test_the_globals_of_our_applications_count(model, monkeypatch):
    application = ModuleType("monai_trt.maisi.stage")
    exec("GAIN = 1\ndef gain(model): return GAIN", vars(application))
    monkeypatch.setitem(sys.modules, application.__name__, application)
    _, first = _watched(model, application.gain)
    application.GAIN = 2
    assert not Snapshot(model, first.assumed, Comparisons()).holding


def test_what_lies_beside_it_is_in_no_key(model, monkeypatch):
    _, first = _watched(model, lambda m: TABLE["gain"] * m.window.high * int(os.environ["GAIN"]))
    monkeypatch.setitem(TABLE, "epoch", 1)
    monkeypatch.setenv("OTHER", "1")
    model.window.low, model.arguments.gain = 5, 5
    assert Snapshot(model, first.assumed, Comparisons()).holding
