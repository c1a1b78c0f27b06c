"""A graph means what PyTorch means at every size that it admits."""

import logging

import pytest
import torch.nn.functional as F

from tests.export.formulas import Formulas, misses
from tests.graphs import export
from tests.helpers import BACKEND, rand

RANGE = [{name: [[1, 2, 5, length] for length in (4, 12, 100)] for name in "xy"}]


def of_lengths(*lengths):
    return {length: (rand(1, 2, 5, length), rand(1, 2, 5, length)) for length in lengths}


def resizings(sizes, factors):
    modes = [{"mode": "nearest"}, {"mode": "nearest-exact"}, {"mode": "bilinear"}, {"mode": "bicubic"}]
    modes.append({"mode": "bilinear", "align_corners": True})
    amounts = [{"size": size} for size in sizes] + [{"scale_factor": factor} for factor in factors]
    return {
        str(settings): lambda x, y, settings=settings: F.interpolate(x, **settings)
        for settings in (mode | amount for mode in modes for amount in amounts)
    }


OVER_A_RANGE = resizings([(7, 46)], [(3, 1.5)]) | {
    "rounded up": lambda x, y: x[..., : -(-x.shape[3] // 8)],
}
BY_ODD_FACTORS = resizings([], [(2, 0.7), (41, 1.1)])


def test_over_a_range(hook):
    formulas = dict(OVER_A_RANGE)
    if BACKEND == "onnxruntime":  # TensorRT has neither
        formulas["bytes"] = lambda x, y: F.interpolate((x > 0).byte(), (5, 46))
        formulas["antialiased"] = lambda x, y: F.interpolate(x, scale_factor=(1, 0.5), mode="bilinear", antialias=True)
    model = hook(Formulas(formulas), verify=False, input_profiles=RANGE)
    assert not misses(model, of_lengths(12, 7, 14, 28, 33, 56, 90))


def test_factors_that_fp32_rounds(hook):
    assert not misses(hook(Formulas(BY_ODD_FACTORS), verify=False), of_lengths(90))


def test_sizes_that_fp32_rounds_are_not_left_to_the_graph(hook):
    model = hook(
        Formulas({"shrunk": lambda x, y: F.interpolate(x, scale_factor=0.7)}), verify=False, input_profiles=RANGE
    )
    assert not misses(model, of_lengths(12, 90))


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(("formulas", "profiles"), [(OVER_A_RANGE, RANGE), (BY_ODD_FACTORS, [])], ids=["range", "odd"])
def test_tensorrt_builds_them(formulas, profiles, precision):
    pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")
    from monai_trt.backends.tensorrt.build import build_engine

    inputs = dict(zip("xy", (item.half() for item in of_lengths(12)[12]), strict=True))
    graph, _ = export(Formulas(formulas), inputs, precision, input_profiles=profiles)
    plan = build_engine(graph.model, precision, graph.conditions.profiles, {}, logging.getLogger("monai_trt"))
    assert plan[1:4] == b"trt"
