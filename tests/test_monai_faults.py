"""One test for each kind of fault in MONAI 1.6's own trt_compile."""

import gc
import os

import pytest
import torch
from monai.data import MetaTensor
from monai.networks.nets import UNet

from monai_trt import ExportError, ShapeError, trt_compile
from tests.helpers import DEVICE, Net, assert_same, check, rand, record, unhooked


def test_01_keywords_in_any_order(hook):
    model, a, b = hook(Net(lambda self, a, b: self.linear(a) - 2 * b)), rand(), rand()
    check(model, b=b, a=a)
    check(model, a, b=b)
    check(model, a, b)
    assert record(model).builds == 1


def test_02_no_stale_engine_after_weights_or_precision_change(hook):
    model = hook(Net())
    check(model, rand())
    model.load_state_dict(Net().state_dict())
    check(model, rand())
    other = hook(unhooked(model), precision="tf32")
    check(other, rand(), _tolerance=5e-3)
    assert (record(model).builds, record(other).builds) == (2, 1)


def test_03_a_rejected_shape_is_an_error(hook):
    model = hook(Net(), dynamic_batchsize=[1, 2, 3])
    check(model, rand(2, 4))
    with pytest.raises(ShapeError, match=r"'x' has shape \(4, 4\).*\[1, 2, 3\]"):
        model(rand(4, 4))
    check(model, rand(3, 4))


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_04_outputs_are_never_overwritten(hook, use_cuda_graph):
    model = hook(Net(lambda self, x: {"y": [self.linear(x)]}), use_cuda_graph=use_cuda_graph)
    inputs = [rand() for _ in range(4)]
    for x, result in zip(inputs, [check(model, x) for x in inputs], strict=True):
        assert_same(result, model.orig_forward(x))


def test_05_optional_arguments_are_neither_kept_nor_frozen(hook):
    model, x = (
        hook(Net(lambda self, x, extra=None, scale=2.0: self.linear(x if extra is None else x + extra) * scale)),
        rand(),
    )
    for kwargs in [{}, {"extra": rand(), "scale": 5.0}, {}, {"scale": 3.0}]:
        check(model, x, **kwargs)


def test_06_the_defaults_work(base):
    check(trt_compile(Net().to(DEVICE), base), rand(), _tolerance=2e-2)


def test_07_output_names_match_by_key(hook):
    model, x = hook(Net(lambda self, x: {"a": self.linear(x), "b": x + 1}), output_names=["b", "a"]), rand()
    expected = model.orig_forward(x)
    assert_same(model(x), {"b": expected["b"], "a": expected["a"]})
    assert record(model).engine_calls == 1


def test_08_dtypes_are_checked_and_temporaries_kept(hook):
    model = hook(Net(lambda self, x: self.linear(x.float())))
    for dtype in (torch.float32, torch.int64, torch.float64, torch.uint8):
        x = (rand(4, 4096).abs() * 9).to(dtype).T
        check(model, x)
        result = model(x)
        litter = [torch.full((4096, 4), torch.nan, device=DEVICE) for _ in range(8)]
        assert_same(result, model.orig_forward(x))
        del litter


def test_09_the_state_dict_keeps_its_keys(hook):
    model = UNet(2, 1, 1, (2, 4), (2,), norm="instance").to(DEVICE)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    modules = list(model.modules())
    check(hook(model, precision="fp16"), rand(1, 1, 8, 8), _tolerance=2e-2)
    assert_same(dict(model.state_dict()), before, tolerance=0)
    assert list(model.modules()) == modules


def test_10_a_failed_build_keeps_the_hook(hook):
    model = hook(Net(lambda self, x, numpy=False: torch.as_tensor(x.cpu().numpy()) if numpy else self.linear(x)))
    for _ in range(2):
        with pytest.raises(ExportError, match=r"NumPy.*fallback=True"):
            model(rand(), numpy=True)
    check(model, rand())


def test_11_structures_metadata_and_string_defaults(hook):
    model = hook(Net(lambda self, x, mode="nearest": {mode: [(self.linear(x),)]}))
    check(model, MetaTensor(rand(), affine=torch.eye(4) * 2))


def test_12_bf16_outputs(hook):
    model = hook(Net(lambda self, x: self.linear(x) * 1e6).bfloat16(), precision="bf16")
    assert check(model, rand(dtype=torch.bfloat16), _tolerance=5e-2).dtype == torch.bfloat16


def test_13_cuda_graphs_follow_addresses_and_shapes(hook):
    model = hook(Net(), use_cuda_graph=True, dynamic_batchsize=[1, 2, 8])
    inputs = [rand(batch, 4) for batch in (2, 2, 8, 1, 2, 2)]
    while inputs:
        check(model, inputs.pop())
        gc.collect()


def test_14_a_plan_appears_whole_and_under_a_lock(hook, base, monkeypatch):
    from filelock import FileLock, Timeout

    renamed, rename = [], os.replace

    def spy(source, target):
        if str(target).startswith(base):
            with pytest.raises(Timeout):
                FileLock(f"{base}.plan.lock", timeout=0).acquire()
            renamed.append(str(target))
        rename(source, target)

    monkeypatch.setattr(os, "replace", spy)
    check(model := hook(Net()), rand())
    assert record(model).plans[0] in renamed
