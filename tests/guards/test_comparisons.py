"""When an engine that has passed meets PyTorch again, and what PyTorch answers instead."""

import functools
import logging
import os
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from monai_trt.builder.loader import Loader
from monai_trt.builder.reference import EagerReference
from monai_trt.errors import ExportError, ReferenceMemoryError
from tests.helpers import Net, assert_same, check, rand, record, unhooked, warnings_in

REACHED = []


@pytest.fixture
def comparisons(monkeypatch):
    made, compare = [], Loader.compare
    monkeypatch.setattr(Loader, "compare", lambda *args: (made.append(1), compare(*args)))
    return made


def _unrecorded(self, x):
    return self.linear(x) * object.__getattribute__(self, "gain")


def test_a_count_of_epochs_soon_costs_no_comparison(hook, comparisons):
    model, x = hook(Net()), rand()
    for model.epoch in range(8):
        check(model, x)
    assert len(comparisons) == 2 and record(model).builds == 1


def test_what_no_record_shows_is_found_by_a_comparison_also_after_a_restart(hook, comparisons):
    model, x = hook(Net(_unrecorded)), rand()
    for model.gain in (1, 2, 3, 4):
        check(model, x), check(model, x)
    assert (len(comparisons), record(model).builds) == (3, 4)
    for gain, builds in (4, 0), (5, 1):
        (again := unhooked(model)).gain = gain
        check(hook(again), x), check(again, x)
        assert record(again).builds == builds
    assert len(comparisons) == 5


def test_the_environment_is_in_the_key(hook, monkeypatch):
    for value, builds in ("1", 1), ("2", 1), ("1", 0):
        monkeypatch.setenv("GAIN", value)
        torch.manual_seed(0)
        check(model := hook(Net(lambda self, x: self.linear(x) * int(os.environ["GAIN"])), verify=False), rand())
        assert record(model).builds == builds


def test_a_stored_plan_answers_where_pytorch_lacks_the_memory(hook, monkeypatch, caplog):
    check(model := hook(Net()), x := rand())

    def lacking(*_):
        raise ReferenceMemoryError

    monkeypatch.setattr(EagerReference, "run", lacking)
    check(again := hook(unhooked(model)), x), check(again, x)
    assert record(again).builds == 0 and ["too little memory" in each for each in warnings_in(caplog)] == [True]


def test_a_stored_plan_meets_a_checkpointed_call_and_refuses_a_bad_index_first(hook):
    model = Net(lambda self, x, i: torch.utils.checkpoint.checkpoint(self.linear, x, use_reentrant=False)[i])
    check(hook(model), x := rand(), index := torch.arange(2, device=x.device))
    with pytest.raises(IndexError):
        (again := hook(unhooked(model)))(x, index + 1)
    check(again, x, index)
    assert record(again).builds == 0


def test_a_module_in_a_closure_has_a_mode_of_its_own(hook):
    outside, x = Net(lambda self, x: x + self.training), rand()
    model = hook(Net(lambda self, x: outside(self.linear(x))))
    for mode, builds in (True, 1), (True, 1), (False, 2):
        outside.train(mode)
        check(model, x)
        assert record(model).builds == builds


@pytest.mark.parametrize(("is_read_early", "size"), [(False, None), (True, None), (True, 4)])
def test_a_file_that_is_read_once_is_in_the_key(hook, tmp_path, is_read_early, size):
    """The first input does not reach the limit, so no comparison would tell."""
    file, x = tmp_path / f"limit-{is_read_early}", rand().sigmoid()
    limit = functools.lru_cache(size)(lambda path: float(path.read_text()))
    for text, builds in ("9", 1), ("2", 1), ("2", 0):
        file.write_text(text), limit.cache_clear(), is_read_early and limit(file)
        torch.manual_seed(0)
        hook(model := Net(lambda self, x: x.clamp(max=limit(file))))(x)
        check(model, x * 5)
        assert record(model).builds >= builds if size else record(model).builds == builds  # its order may vary


@pytest.mark.parametrize("generator", [np.random.default_rng(1), random.Random(0)])
def test_a_generator_outside_the_module_is_refused(hook, generator):
    with pytest.raises(ExportError, match="'generator' from call to call"):
        hook(Net(lambda self, x: x.flip(0) if generator.random() < 1e-9 else x + 1))(rand())


def test_an_attribute_of_a_weight_reaches_the_trace(hook):
    model = hook(Net(lambda self, x: x * self.linear.weight.gain), fallback=True)
    for model.linear.weight.gain in (2, 3):
        assert_same(model(x := rand()), x * model.linear.weight.gain)


def test_each_grad_mode_has_its_branch(hook):
    model, x = hook(Net(lambda self, x: self.linear(x) + torch.is_grad_enabled())), rand()
    for mode in (False, True, False):
        with torch.set_grad_enabled(mode):
            assert_same(model(x), model.orig_forward(x))
    assert (record(model).builds, record(model).engine_calls) == (2, 3)


def test_the_branch_that_a_condition_has_not_taken_counts(hook):
    model = Net(lambda self, x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * self.gain, (x,)))
    model.gain, x = 2, rand().abs()
    hook(model)(x)
    model.gain = 3
    model(x)
    assert_same(model(-x), -3 * x)
    assert record(model).engine_calls == 3


@pytest.mark.parametrize("source", ["a file", "the clock"])
def test_pytorch_answers_a_forward_that_asks_the_world_and_its_parts_get_engines(hook, tmp_path, caplog, source):
    ask = (tmp_path / "gain").read_text if source == "a file" else lambda: time.time() > 0
    model = hook(nn.Sequential(Net(lambda self, x: self.linear(x) * int(ask()))))
    for text in "12":
        (tmp_path / "gain").write_text(text)
        check(model, rand())
    assert record(model).engine_calls == 0 and "another answer each time" in warnings_in(caplog)[0]


def _checking(self, x):
    if not torch.compiler.is_compiling():
        if (x.abs() > 2).any():
            raise ValueError("out of range")
        x = x.flip(0) if x[0, 0] < 0 else x.clone() if x[0, 1] < 0 else x
    REACHED.append(type(x) is torch.Tensor)
    return self.linear(x)


def test_checks_and_branches_that_an_export_leaves_out_still_count(hook, comparisons):
    model, x = hook(Net(_checking)), rand().sigmoid()
    for first, engines in ([0.5, 0.5], 1), ([0.5, -0.5], 1), ([-0.5, 0.5], 0):
        x[0, :2] = torch.tensor(first)
        check(model, x, _engines=engines)
        compared = len(comparisons)
        REACHED.clear()
        model(x)
        assert (len(comparisons), sum(REACHED)) == (compared, 1 - engines)
    x[0, 0] = 2.5
    with pytest.raises(ValueError, match="out of range"):
        model(x)


class Limits:
    def __init__(self, high):
        self.high = high


def _cached(decorator):
    """Each kind gives a function for the limit, and one that edits the setting and empties the cache."""
    setting = [9]
    limit = decorator(lambda name, unit: Limits(setting[0]))
    return lambda: limit("high", unit=1), lambda high: (setting.insert(0, high), limit.cache_clear(), limit("", 0))


def _edited():
    limit = functools.cache(lambda name: Limits(9))
    return lambda: limit("high"), lambda high: setattr(limit("high"), "high", high)


def _in_a_dict():
    table = {}
    return lambda: table.setdefault(("high", 1), Limits(9)), lambda high: table.update({("high", 1): Limits(high)})


def _in_a_variable():
    limit = None

    def get():
        nonlocal limit
        limit = limit or Limits(9)
        return limit

    return get, lambda high: setattr(get(), "high", high)


CACHES = {
    "unbounded": lambda: _cached(functools.cache),
    "bounded": lambda: _cached(functools.lru_cache(4)),
    "an edited result": _edited,
    "a dict": _in_a_dict,
    "a variable": _in_a_variable,
}


@pytest.mark.parametrize("is_filled_early", [False, True])
@pytest.mark.parametrize("kind", CACHES)
def test_a_changed_entry_of_a_cache_is_found_though_no_comparison_shows_it(hook, kind, is_filled_early):
    (limit, change), x = CACHES[kind](), rand().sigmoid()
    if is_filled_early:
        limit()
    hook(model := Net(lambda self, x: x.clamp(max=limit().high)))(x)
    change(2)
    model(x)
    check(model, x * 5)
    assert record(model).builds == 2


def test_other_entries_of_a_cache_build_nothing_and_a_kept_graph_is_checked_too(hook):
    limits, x = {"high": 9}, rand().sigmoid()
    limit = functools.lru_cache(2)(lambda name: limits.get(name))
    limit("high"), limit("other")
    check(model := hook(Net(lambda self, x: self.linear(x) + x.clamp(max=limit("high")))), x)
    for name in "abc":
        limit(name), limit(name * 2), check(model, x)
    limit.cache_clear()
    check(again := hook(unhooked(model)), x)
    assert (record(model).builds, record(again).builds) == (1, 0)
    limits["high"] = 2
    limit.cache_clear(), model.linear.reset_parameters()
    check(model, x), check(model, x * 5)


def test_state_in_a_cached_result_is_refused(hook):
    calls = functools.cache(lambda name: Limits(0))
    calls("steps")

    def forward(self, x):
        calls("steps").high += 1
        return x * 2 if calls("steps").high > 100 else x + 1

    with pytest.raises(ExportError, match="'high' from call to call"):
        hook(Net(forward))(rand())


def test_a_counter_that_is_only_logged_soon_costs_nothing(hook, comparisons):
    def forward(self, x):
        self.log.debug(f"step {self.step} of {steps}")
        print("step", self.step + 1)
        return self.linear(x)

    model, x = hook(Net(forward)), rand()
    model.log = logging.getLogger("steps")
    for steps in range(8):
        model.step = steps
        check(model, x)
    assert (len(comparisons), record(model).builds) == (2, 1)


@pytest.mark.parametrize(
    ("read", "builds"),
    [(lambda m: 0, 1), (lambda m: m.step, 3), (lambda m: sum(m.buffers()), 3), (lambda m: m.state_dict()["step"], 3)],
)
def test_a_buffer_counts_only_if_it_is_read(hook, read, builds):
    model, x = Net(lambda self, x: self.linear(x) + read(self)), rand()
    model.register_buffer("step", torch.zeros(()))
    check(hook(model), x)
    model.step += 1
    check(model, x)
    model.step = model.step + 1
    check(model, x)
    assert record(model).builds == builds
