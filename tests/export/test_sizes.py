"""A graph means what PyTorch means at every size that it admits."""

import pytest
import torch.nn.functional as F

from monai_trt.reporting import Log
from tests.export.formulas import Formulas, misses
from tests.graphs import export
from tests.helpers import BACKEND, assert_same, needs_gpu, rand, record

RANGE = [{name: [[1, 2, 5, length] for length in (4, 12, 100)] for name in "xy"}]


def of_lengths(*lengths):
    return {length: (rand(1, 2, 5, length), rand(1, 2, 5, length)) for length in lengths}


MODES = [{"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")]
MODES.append({"mode": "bilinear", "align_corners": True})


def resizings(sizes, factors, modes=MODES):
    amounts = [{"size": size} for size in sizes] + [{"scale_factor": factor} for factor in factors]
    return {
        str(settings): lambda x, y, settings=settings: F.interpolate(x, **settings)
        for settings in (mode | amount for mode in modes for amount in amounts)
    }


ROUNDED_UP = {"rounded up": lambda x, y: x[..., : -(-x.shape[3] // 8)]}
OVER_A_RANGE = resizings([(7, 46)], [(3, 1.5)]) | ROUNDED_UP
BY_ODD_FACTORS = resizings([], [(2, 0.7), (41, 1.1)])


@pytest.mark.parametrize("mode", [*MODES, None], ids=str)
def test_over_a_range(hook, mode):
    formulas = resizings([(7, 46)], [(3, 1.5)], [mode]) if mode else dict(ROUNDED_UP)
    if not mode and BACKEND == "onnxruntime":  # TensorRT has neither
        formulas["bytes"] = lambda x, y: F.interpolate((x > 0).byte(), (5, 46))
        formulas["antialiased"] = lambda x, y: F.interpolate(x, scale_factor=(1, 0.5), mode="bilinear", antialias=True)
    model = hook(Formulas(formulas), verify=False, input_profiles=RANGE)
    assert not misses(model, of_lengths(12, 7, 14, 28, 33, 56, 90))


@needs_gpu
def test_verification_keeps_all_of_them_in_one_engine_right(hook):
    """TensorRT-RTX 1.6.1 gets the bilinear ones wrong once the input is longer than 46."""
    model = hook(Formulas(OVER_A_RANGE), input_profiles=RANGE)
    for x, y in of_lengths(12, 33, 56, 90).values():
        assert_same(model(x, y), model.orig_forward(x, y))
    assert record(model).engine_calls >= 2


def test_factors_that_fp32_rounds(hook):
    assert not misses(hook(Formulas(BY_ODD_FACTORS), verify=False), of_lengths(90))


def test_sizes_that_fp32_rounds_are_not_left_to_the_graph(hook):
    model = hook(
        Formulas({"shrunk": lambda x, y: F.interpolate(x, scale_factor=0.7)}), verify=False, input_profiles=RANGE
    )
    assert not misses(model, of_lengths(12, 90))


def test_a_factor_that_leaves_a_size_as_it_is(hook):
    """PyTorch then copies that axis, whatever the factor."""
    formulas = resizings([], [1.125], [{"mode": "bilinear"}])
    assert not misses(hook(Formulas(formulas), verify=False, input_profiles=RANGE), of_lengths(12, 7))


def test_pooling_with_ceil_mode_at_each_small_size(hook):
    formulas = {
        "maximum": lambda x, y: F.max_pool2d(x, 3, 2, ceil_mode=True),
        "average": lambda x, y: F.avg_pool2d(x, 4, 3, 1, ceil_mode=True),
        "without padding": lambda x, y: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    }
    model = hook(Formulas(formulas), verify=False, input_profiles=RANGE)
    assert not misses(model, of_lengths(*range(12, 3, -1))) and record(model).builds < 9  # so some are dynamic


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(("formulas", "profiles"), [(OVER_A_RANGE, RANGE), (BY_ODD_FACTORS, [])], ids=["range", "odd"])
def test_tensorrt_builds_them(formulas, profiles, precision):
    pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")
    from monai_trt.backends.tensorrt.build import build_engine

    inputs = dict(zip("xy", (item.half() for item in of_lengths(12)[12]), strict=True))
    graph, _ = export(Formulas(formulas), inputs, precision, input_profiles=profiles)
    plan = build_engine(graph.model, precision, graph.conditions.profiles, {}, Log(None, "net"))
    assert plan[1:4] == b"trt"
