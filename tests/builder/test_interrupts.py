"""Ctrl-C ends a build soon, and leaves a process in which the next call builds."""

import builtins
import logging
import math
import random
import signal
import sys
import warnings
from contextlib import suppress
from importlib import import_module
from itertools import count

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from monai_trt.model.eager import is_bypassed
from monai_trt.process import interrupts
from monai_trt.process.exclusive import exclusive
from monai_trt.torch_internals import Internal, is_transformed
from tests.builder.moments import at_each_moment
from tests.helpers import Net, check, rand, record


@pytest.fixture(autouse=True)
def _python_handles_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def state_of_the_process():
    owners = [nn.Module, math, random, np.random, warnings.catch_warnings, logging.Logger, torch.random]
    return (
        [(type(owner), dict(vars(owner))) for owner in owners],
        [internal.get() for internal in Internal if internal.exists()],
        (builtins.max, list(warnings.filters), sys.getprofile(), sys.gettrace(), is_transformed(), is_bypassed()),
        (torch.is_grad_enabled(), torch.is_anomaly_enabled(), dict(torch.ops.aten.linear.default.py_kernels)),
    )


def test_the_call_after_an_interrupted_one_builds(hook):
    model, x, moments = hook(Net()), rand(3, 4), []
    with at_each_moment(lambda: moments.append(None)), torch.no_grad():
        model.forward(rand())
    before = state_of_the_process()
    for interrupted, chosen in enumerate(count(0, len(moments) // 5)):  # two builds need not have as many moments
        countdown = count(chosen, -1)
        with at_each_moment(lambda left=countdown: next(left) or ctrl_c()), suppress(KeyboardInterrupt):
            model.forward(x)
            assert interrupted >= 3 and next(countdown) >= 0  # no Ctrl-C was swallowed
            break
        assert state_of_the_process() == before
    check(model, x)
    assert record(model).builds == 2 and state_of_the_process() == before


@pytest.mark.parametrize("step", [(fx.Interpreter, "run"), (ir.passes.Sequential, "call")])
def test_an_export_stops_at_its_next_step(hook, monkeypatch, step):
    events, original = [], getattr(*step)

    def interrupted(*args, **kwargs):
        ctrl_c()
        events.append("held back")
        result = original(*args, **kwargs)
        events.append("finished")
        return result

    monkeypatch.setattr(*step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        hook(Net(lambda self, x: self.linear(x).cumsum(0)))(rand())  # which torch traces a second time
    assert events == ["held back"]


def test_an_import_is_finished_first(tmp_path, monkeypatch):
    (tmp_path / "interrupted_import.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nwhole = True")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt), exclusive():
        import_module("interrupted_import")
    assert sys.modules.pop("interrupted_import").whole


@pytest.mark.parametrize(("block", "presses"), [(exclusive, 1), (interrupts.deferred, 2)])
def test_ctrl_c_is_immediate_where_that_is_safe_or_the_second_time(block, presses):
    survived = []
    with pytest.raises(KeyboardInterrupt), block():
        for press in range(3):
            ctrl_c()
            survived.append(press)
    assert len(survived) == presses - 1


def test_the_programs_own_handler_decides(hook):
    def forward(self, x):
        if get_proxy_mode():  # only in the export
            ctrl_c()
        return self.linear(x)

    signal.signal(signal.SIGINT, handler := lambda number, frame: received.append(number))
    received = []
    check(hook(Net(forward)), rand())
    assert received == [signal.SIGINT] and signal.signal(signal.SIGINT, signal.default_int_handler) is handler


def test_tensorrts_build_stops(monkeypatch):
    pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")
    from monai_trt.backends.tensorrt.build import _Monitor
    from tests.backends.test_tensorrt_build import plan_of

    answers, step_complete = [], _Monitor.step_complete
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_Monitor, "phase_start", lambda *_: answers or (answers.append(None), ctrl_c()))
        patch.setattr(_Monitor, "step_complete", lambda *args: answers.append(step_complete(*args)) or answers[-1])
        plan_of(Net(), {"x": rand()})
    assert False in answers
    assert plan_of(Net(), {"x": rand()})
