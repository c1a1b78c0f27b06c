"""One network is traced while another's engine is made. Nothing else overlaps."""

import copy
import logging
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from monai_trt import ExportError, trt_compile
from monai_trt.backends import onnxruntime
from monai_trt.process.exclusive import exclusive, released
from monai_trt.process.patches import patched, patched_here
from monai_trt.process.side_by_side import side_by_side
from tests.builder.test_forks import succeeds_in_a_child
from tests.helpers import Net, assert_same, record

X = torch.randn(2, 4)


@pytest.fixture
def loading(monkeypatch):
    """Has a function called whenever ONNX Runtime loads an engine."""

    def loading(act):
        session = onnxruntime.Session
        monkeypatch.setattr(onnxruntime, "Session", lambda *args: (act(), session(*args))[1])

    return loading


@pytest.fixture
def models(tmp_path):
    return [trt_compile(Net().eval(), tmp_path / name) for name in "abc"]


def test_engines_are_made_at_once_and_the_process_stays_as_it_was(models, loading):
    before = logging.Logger.isEnabledFor, list(warnings.filters)
    loading(partial(threading.Barrier(3).wait, 120))
    with torch.no_grad():
        results = side_by_side([partial(model, X) for model in models])
        for model, result in zip(models, results, strict=True):
            assert_same(result, model.orig_forward(X))
    assert [(record(model).builds, record(model).engine_calls) for model in models] == [(1, 1)] * 3
    assert not results[0].requires_grad and (logging.Logger.isEnabledFor, warnings.filters) == before


def test_jobs_start_in_order_take_turns_and_have_the_callers_modes():
    events = []

    def job(name):
        events.append(name)
        time.sleep(0.05)
        events.append(name)
        return torch.is_inference_mode_enabled(), (X @ X.T).dtype

    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert side_by_side([partial(job, name) for name in "abc"]) == [(True, torch.bfloat16)] * 3
    assert "".join(events) == "aabbcc"


def test_a_copy_waits_for_the_plan_that_is_being_made(models, loading):
    twins = [models[0], copy.deepcopy(models[0])]
    loading(partial(time.sleep, 0.3))
    side_by_side([partial(model, X) for model in twins])
    assert [(record(model).builds, record(model).loads) for model in twins] == [(1, 0), (0, 1)]


def test_the_first_error_is_raised_and_ends_the_others(models, tmp_path):
    bad, ended = trt_compile(Net(lambda self, x: x * torch.rand(1)).eval(), tmp_path / "bad"), threading.Event()

    def fail():
        try:
            bad(X)
        finally:
            ended.set()

    def build_later():
        with released():
            assert ended.wait(120)
        models[0](X)

    with pytest.raises(ExportError, match="random"):
        side_by_side([build_later, fail, partial(models[1], X)])
    assert [record(model).builds for model in models] == [0, 0, 0]


def test_ctrl_c_ends_all_builds_and_the_next_calls_build(models, loading, monkeypatch):
    def press_once():
        if not pressed:
            pressed.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
            time.sleep(0.3)

    pressed, handler, threads = [], signal.signal(signal.SIGINT, signal.default_int_handler), set(threading.enumerate())
    loading(press_once)
    with pytest.raises(KeyboardInterrupt):
        side_by_side([partial(model, X) for model in models])
    signal.signal(signal.SIGINT, handler)
    assert not [each for each in set(threading.enumerate()) - threads if each.name != "tqdm_monitor"]
    assert [record(model).builds for model in models] == [0, 0, 0]
    with torch.no_grad():
        assert_same(models[1](X), models[1].orig_forward(X))
    assert record(models[1]).engine_calls == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_of_a_build_that_has_given_up_its_turn_does_not_wait(models, loading):
    def work():
        assert_same(side_by_side([partial(model, X) for model in models[:2]])[0], models[0].orig_forward(X))
        assert record(models[0]).fallback_calls == 1

    outcomes = []
    with ThreadPoolExecutor(1) as other:
        loading(lambda: outcomes.append(other.submit(succeeds_in_a_child, work).result()))
        models[0](X)
    assert outcomes == [True]


def test_a_nested_turn_is_given_up_whole_and_taken_back():
    def take():
        with exclusive():
            return True

    with ThreadPoolExecutor(1) as other:
        with exclusive():
            with exclusive(), released():
                assert other.submit(take).result(60)
            waiting = other.submit(take)
            time.sleep(0.1)
            assert not waiting.done()
        assert waiting.result(60)


@pytest.mark.parametrize("patch", [patched, patched_here])
def test_patches_may_end_in_any_order(patch):
    owner = SimpleNamespace(function=(original := lambda: 0))
    first, second = patch(owner, "function", lambda: 1), patch(owner, "function", lambda: 2)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert owner.function() == 2
    second.__exit__(None, None, None)
    assert owner.function is original
