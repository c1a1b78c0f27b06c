"""What we replace in other packages, and for how long."""

import json
import math
import re
from pathlib import Path

import pytest
import torch

import monai_trt
from monai_trt import torch_internals
from monai_trt.process.patches import patched
from monai_trt.torch_internals import DEVICE_WIDE_CALLS, Internal
from tests.helpers import Net, check, output_of, rand, record, start_python, warnings_in


@pytest.fixture(scope="module")
def census(tmp_path_factory):
    code = "import json, sys; from tests.process.census import take; print(json.dumps(take(sys.argv[1])))"
    return json.loads(output_of(start_python(code, tmp_path_factory.mktemp("plans"))))


def test_a_build_replaces_few_attributes(census):
    fixed, ranged = set(census["fixed"]), set(census["ranged"])
    assert {name for name in fixed if not name.startswith("torch.")} == {
        *("builtins.open", "io.open", "logging.Logger.isEnabledFor"),
        *("random.__class__", "random.setstate", "numpy.random.__class__", "numpy.random.mtrand.__class__"),
        *("warnings._add_filter", "warnings.catch_warnings.__enter__", "warnings.catch_warnings.__exit__"),
    }
    assert 30 < len(fixed) <= 41 + Internal.MATCH_TRANSLATION.is_expected()
    assert ranged - fixed == {"builtins.max", "builtins.min", "math.pow", "torch._meta_registrations.div_rtn"}


def test_uncompile_leaves_the_process_as_it_was(census):
    assert census["hooked"] == census["all uncompiled"] == []
    assert census["one uncompiled"] == ["_global_optimizer_post_hooks"]  # the other model still needs it
    assert census["fork handlers"] == ["monai_trt.process.forks"]


def test_min_and_max_of_a_size_hold_for_its_whole_range(hook):
    model = hook(
        Net(lambda self, x: self.linear(x) * max(x.shape[0], 4) + min(x.shape[0], 5)), dynamic_batchsize=[2, 3, 8]
    )
    for batch in 3, 8, 2:
        check(model, rand(batch, 4))
    assert record(model).builds == 1


def test_a_power_of_a_float_holds_for_all_its_values(hook):
    model = hook(Net(lambda self, x, gain: self.linear(x) * math.pow(gain, 2)))
    for gain in 1.5, 2.5:
        check(model, rand(), gain)
    assert record(model).builds == 1


def test_torch_has_the_internals_that_its_release_should_have():
    assert {each for each in Internal if each.exists()} == {each for each in Internal if each.is_expected()}
    assert all(hasattr(*call) for call in DEVICE_WIDE_CALLS)


def test_a_missing_internal_is_named_once(hook, monkeypatch, caplog):
    place = Internal.place
    monkeypatch.setattr(
        Internal, "place", lambda self: (torch, "gone") if self is Internal.STACK_TRACE else place(self)
    )
    torch_internals._warn_of_missing.cache_clear()
    check(hook(Net()), rand())
    assert [Internal.STACK_TRACE.value in text for text in warnings_in(caplog)] == [True]


def test_what_is_not_there_cannot_be_replaced():
    with pytest.raises(AttributeError, match="gone"), patched(torch, "gone", 1):
        pass
    assert not hasattr(torch, "gone")


def test_the_package_has_no_use_for_mocks():
    files = Path(monai_trt.__file__).parent.rglob("*.py")
    assert not [file for file in files if re.search(r"^\s*(from|import) (unittest|mock)\b", file.read_text(), re.M)]
