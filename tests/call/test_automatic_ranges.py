"""With no range declared, a second size gets a plan for many."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from monai.networks.nets import UNet
from monai.networks.nets.basic_unet import UpCat
from torch import nn

from monai_trt import BuildError, CacheError, RunError, ShapeError, load, prepare, release
from monai_trt.builder import builder
from monai_trt.builder.builder import Builder
from monai_trt.builder.reference import EagerReference
from monai_trt.runtime.runner import Runner
from tests.helpers import Net, assert_same, check, rand, record, unhooked


def plans_of(model):
    return [runner.plan.manifest for runner in model.forward._dispatcher.loaded.runners]


def last_used(model):
    return plans_of(model)[0]


def profile(model):
    (only,) = last_used(model).conditions.profiles
    return {name: [tuple(shape) for shape in corners] for name, corners in only.items()}


def builds_for(model, *shapes):
    for shape in shapes:
        check(model, rand(*shape))
    return record(model).builds


def rows(*counts):
    return [(count, 4) for count in counts]


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls


def hint(size):
    """A size as no trace can follow it, which stands in for a fault of a backend."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def wrong_if(is_wrong):
    """An engine with a range is off at these numbers of rows."""

    def forward(self, x):
        count = torch.ones_like(x[:, :1]).sum()
        return self.linear(x) + (is_wrong(count) if isinstance(x.shape[0], torch.SymInt) else 0)

    return Net(forward)


def test_the_second_size_brings_a_range_and_an_outgrown_one_a_wider(hook):
    model = hook(Net())
    assert builds_for(model, *rows(3)) == 1 and not last_used(model).conditions.profiles
    assert builds_for(model, *rows(5, 1, 128, 2)) == 2 and profile(model) == {"x": rows(1, 5, 128)}
    assert builds_for(model, *rows(129, 516)) == 3 and profile(model) == {"x": rows(1, 129, 516)}


def test_it_can_be_turned_off(hook):
    assert builds_for(hook(Net(), dynamic=False), *rows(3, 5, 6)) == 3


def test_all_spatial_axes_vary_at_once_and_the_batch_only_once_it_has(hook):
    model = hook(UNet(2, 1, 2, (2, 2, 2), (2, 2)))
    assert builds_for(model, (1, 1, 20, 12), (1, 1, 20, 16), (1, 1, 8, 60), (1, 1, 4, 8)) == 2
    assert profile(model) == {"x": [(1, 1, 3, 3), (1, 1, 20, 16), (1, 1, 128, 128)]}
    with pytest.raises(RuntimeError, match=r"(?i)sizes of tensors must match"):
        model(rand(1, 1, 10, 10))
    assert builds_for(model, (2, 1, 12, 12), (7, 1, 24, 8)) == 3


def test_inputs_whose_sizes_are_tied_have_corners_that_fit(hook):
    model = hook(Net(lambda self, x, fine, same: self.linear(x) + fine[::3] + same))
    for count in (2, 3, 1, 20):
        check(model, rand(count, 4), rand(3 * count, 4), rand(count, 4))
    assert record(model).builds == 2
    corners = profile(model)
    for corner in range(3):
        shapes = {name: each[corner] for name, each in corners.items()}
        assert unhooked(model)(*(rand(*shape) for shape in shapes.values())).shape == shapes["x"] == shapes["same"]


def test_no_tensor_is_empty_or_too_large_at_a_corner(hook):
    model = hook(nn.Sequential(nn.Conv2d(1, 2**11, 5), nn.AdaptiveAvgPool2d(1)), verify=False)
    for size in (600, 500):
        prepare(model, torch.empty_like(rand(1, 1, size, size)))
    (low, _, high), *_ = (each["input"] for plan in plans_of(model) for each in plan.conditions.profiles)
    assert low == (1, 1, 5, 5) and 0.9 * 2**31 < 2**11 * math.prod(size - 4 for size in high[2:]) < 2**31


def test_a_static_plan_keeps_its_size_also_in_another_process_and_for_other_weights(hook, monkeypatch):
    model = hook(Net())
    assert builds_for(model, *rows(4, 3, 4, 4)) == 2 and not last_used(model).conditions.profiles
    slow_calls = spy(monkeypatch, type(model.forward._dispatcher), "_answer_checked")
    builds_for(model, *rows(3, 4, 3, 4))
    assert not slow_calls

    release(model)
    assert builds_for(model, *rows(3, 4)) == 2 and not last_used(model).conditions.profiles

    model.load_state_dict(Net().state_dict())
    builds_for(model, *rows(4))
    assert not last_used(model).conditions.profiles
    assert builds_for(model, *rows(2, 3, 9)) == 4 and record(model).refits == 2


def test_a_kept_range_that_fails_for_new_weights_leaves_static_plans(hook, monkeypatch):
    builds_for(hook(Net()), *rows(4, 3))
    refused = []

    def assemble(candidate, *args, assemble=builder.assemble):
        if candidate.export.conditions.profiles:
            refused.append(candidate)
            raise BuildError("refused")
        return assemble(candidate, *args)

    monkeypatch.setattr(builder, "assemble", assemble)
    assert builds_for(hook(Net()), *rows(5, 6, 7, 8, 9)) == 5 and len(refused) == 4  # the kept graph, and three traces


def test_sizes_are_known_from_the_plans_of_other_weights(hook):
    builds_for(hook(Net()), *rows(4))
    assert builds_for(hook(Net()), *rows(3, 2, 9)) == 1


def test_a_range_is_stored_for_load_and_for_hooks_that_may_not_build(hook, base):
    model = hook(Net())
    frozen = copy.deepcopy(unhooked(model))
    builds_for(model, *rows(4, 3))
    assert builds_for(hook(frozen, build=False), *rows(4, 9, 1)) == 0
    with pytest.raises(CacheError, match="build is False"):
        frozen(rand(129, 4))
    x = rand(33, 4)
    with torch.no_grad():
        assert_same(load(f"{base}.plan")(x), unhooked(model)(x))


def test_a_declared_batch_joins_the_range_and_still_bounds_it(hook):
    model = hook(nn.Conv2d(1, 2, 3), dynamic_batchsize=[1, 2, 4])
    assert builds_for(model, (2, 1, 8, 8), (3, 1, 8, 8), (1, 1, 9, 8), (4, 1, 5, 30)) == 2
    with pytest.raises(ShapeError, match="dynamic_batchsize"):
        model(rand(5, 1, 9, 9))


def test_hoisting_is_kept(hook):
    model = hook(Net(lambda self, x, held: x + self.linear(held).tanh()), hoist=["held"])
    for count in (2, 3, 7):
        check(model, rand(count, 4), rand(count, 4))
    assert record(model).builds == 2 and last_used(model).hoisted == ("held",)


def test_parts_get_ranges(hook):
    model = nn.Module()
    model.part, model.forward = (
        Net(),
        (lambda self, x: self.part(x) * x.sum().item() ** (x[0, 0].item() > 0)).__get__(model),
    )
    hook(model, fallback=True)
    for count in (2, 3, 7, 1):
        check(model, rand(count, 4))
    assert record(model, "part").builds == 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: torch.stack([row - row.mean() for row in x]),
        lambda self, x: self.linear(x) * hint(x.shape[0]),
        lambda self, x: F.interpolate(x.T[None], scale_factor=1.7),
    ],
    ids=["fixed", "wrong", "refused"],
)
def test_a_range_that_fails_is_tried_once(hook, monkeypatch, forward):
    attempts = spy(monkeypatch, Builder, "_candidates")
    model = Net(forward)
    twin = copy.deepcopy(model)
    assert builds_for(hook(model), *rows(2, 3, 4)) == 3 and builds_for(hook(twin), *rows(5)) == 1
    assert len(attempts) == 5


def test_narrow_traces_are_bounded(hook):
    model = hook(Net(lambda self, x: self.linear(x) * next(n + 1 for n in range(5) if x.shape[0] % 5 == n)))
    assert builds_for(model, *rows(5, 6, 7, 8, 11, 12, 13)) == 4
    assert builds_for(model, *rows(9)) == 5 and not last_used(model).conditions.profiles


def test_few_of_many_new_sizes_run_pytorch(hook, monkeypatch):
    model, x = hook(Net()), rand(64, 4)
    x[0, :2] = torch.tensor([-5, 5])  # so that only the size is new
    for count in (1, 2):
        check(model, x[:count])
    runs = spy(monkeypatch, EagerReference, "run")
    for count in range(3, 65):
        check(model, x[:count])
    assert 0 < len(runs) <= 8 and record(model).builds == 2


@pytest.mark.parametrize(
    ("is_wrong", "sizes"),
    [(lambda count: count == 1, (1,)), (lambda count: count < 4, (3, 2)), (lambda count: count > 40, (30, 41, 60))],
    ids=["one", "small", "large"],
)
def test_a_size_at_which_the_range_is_wrong_gets_its_own_plan(hook, is_wrong, sizes):
    model = hook(wrong_if(is_wrong))
    assert builds_for(model, *rows(10, 12)) == 2 and last_used(model).conditions.is_automatic
    builds_for(model, *rows(*sizes))
    assert not last_used(model).conditions.profiles
    release(model)
    builds_for(model, *rows(*reversed(sizes), 12))


def test_a_range_that_is_wrong_at_odd_sizes_is_never_used(hook):
    model = hook(wrong_if(lambda count: count % 2))
    assert builds_for(model, *rows(10, 12, 11)) == 3


def test_a_table_of_positions_that_ends_before_the_larger_size_has_a_range(hook):
    model = Net(lambda self, x: x + self.table(torch.arange(x.shape[0], device=x.device)))
    model.table = nn.Embedding(20, 4)
    assert builds_for(hook(model), *rows(14, 16, 9, 20, 17)) == 2
    with pytest.raises(IndexError):
        model(rand(21, 4))


def test_a_size_that_the_engine_cannot_run_gets_its_own_plan(hook, monkeypatch):
    def start(runner, call, inputs, start=Runner._start):
        if runner.plan.manifest.conditions.profiles and call.shapes[0][0] == 11:
            raise RunError("refused")
        return start(runner, call, inputs)

    monkeypatch.setattr(Runner, "_start", start)
    assert builds_for(hook(Net()), *rows(10, 12, 11, 11, 13)) == 3


def test_a_block_that_pads_odd_sizes_has_one_range(hook):
    model = hook(UpCat(2, 2, 2, 2, "relu", "batch", bias=True, halves=False))
    for height, width in (8, 8), (9, 6), (6, 9), (7, 7), (12, 4):
        check(model, rand(1, 2, height // 2, width // 2), rand(1, 2, height, width))
    assert record(model).builds == 2
