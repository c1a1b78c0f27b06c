"""The rewrites that fit a layer to Hopper's kernels."""

import numpy as np
import pytest

from monai_trt.graph.rewrites import deep_convolution, narrow_convolution
from monai_trt.kernels.convolution import matcher
from tests.graph.rewrites.cases import (
    apply_rewrites,
    assert_left,
    assert_rewritten,
    convolution,
    model_of,
    node,
    random,
)


@pytest.fixture
def small_layers(monkeypatch):
    monkeypatch.setattr(narrow_convolution, "LEAST_VOXELS", 1)
    monkeypatch.setattr(deep_convolution, "LEAST_INPUTS", 1)


def weight_shape(model):
    return next(tuple(item.inputs[1].shape) for item in model.graph if item.op_type == "Conv")


@pytest.mark.usefixtures("small_layers")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs", "weights"),
    [
        ((3, 1, 32), 1, 48, (1536, 32, 3, 3, 3)),
        ((1, 3, 24), 4, 64, (512, 32, 3, 3, 3)),
        ((2, 3, 2), 32, 32, (64, 32, 3, 3, 4)),
        ((4, 8, 4), 64, 1, (64, 64, 6, 6, 6)),
        ((2, 5, 6), 64, 1, (4, 64, 4, 3, 4)),
        ((3, 2, 12), 8, 8, (64, 32, 3, 4, 3)),
        ((5, 8), 16, 16, (64, 32, 3, 4)),
        ((6, 5), 33, 3, (6, 33, 4, 3)),
        ((16,), 8, 5, (40, 32, 4)),
    ],
)
def test_narrow(sizes, inputs, outputs, weights, bias):
    model = convolution(sizes, inputs, outputs, bias=bias)
    assert_rewritten(model, narrow_convolution=1)
    assert weight_shape(model) == weights


@pytest.mark.usefixtures("small_layers")
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"),
    [((4, 4), 64, 64), ((4, 4), 32, 48), ((3, 5), 32, 32), ((8, 12), 4, 8), ((8, 32), 3, 8)],
)
def test_wide_layers_and_sizes_that_do_not_divide_are_left(sizes, inputs, outputs):
    assert_left(convolution(sizes, inputs, outputs), "narrow_convolution")


def test_narrow_needs_many_voxels_and_few_returned_channels():
    assert_left(convolution((8, 8), 32, 32), "narrow_convolution")
    assert_left(convolution((256, 256), 32, 32, last=True), "narrow_convolution")
    assert_rewritten(convolution((256, 256), 32, 2, batch=1, last=True), narrow_convolution=1)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 2, 5), (5, 3)])
def test_deep(sizes, bias):
    assert_rewritten(convolution(sizes, 256, 6, batch=2, bias=bias, last=True), deep_convolution=1)


@pytest.mark.parametrize("change", [{"inputs": 128}, {"batch": "batch"}, {"batch": 2**16}], ids=str)
def test_shallow_or_large_layers_are_left(change):
    settings = {"sizes": (4, 4), "inputs": 256, "outputs": 8, "batch": 1} | change
    assert_left(convolution(**settings), "deep_convolution")


@pytest.mark.usefixtures("small_layers")
@pytest.mark.parametrize("name", ["narrow_convolution", "deep_convolution"])
@pytest.mark.parametrize(
    "change",
    [
        {"kernel": 5},
        {"strides": [1, 2]},
        {"dilations": [2, 1]},
        {"pads": [1, 1, 0, 1]},
        {"group": 2},
        {"sizes": (8, "width")},
    ],
    ids=str,
)
def test_other_convolutions_are_left(name, change):
    settings = {"sizes": (8, 8), "inputs": 32, "outputs": 32, "batch": 1}
    assert_rewritten(convolution(**settings), **{name: 1})
    assert_left(convolution(**settings | change), name)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 2, 5), (5, 3)])
def test_odd_projection(sizes, bias):
    assert_rewritten(convolution(sizes, 8, 105, kernel=1, bias=bias, last=True), odd_projection=1)


@pytest.mark.parametrize(
    "change", [{"outputs": 104}, {"outputs": 14}, {"last": False}, {"kernel": 3}, {"strides": [2, 2]}], ids=str
)
def test_other_projections_are_left(change):
    settings = {"sizes": (4, 4), "inputs": 8, "outputs": 105, "kernel": 1, "last": True} | change
    assert_left(convolution(**settings), "odd_projection")


def group_norm(sizes, channels=24, groups=4):
    layer = node("GroupNormalization", "x,scale,bias", "y", num_groups=groups, epsilon=0.3)
    model = model_of(
        [layer], {"x": [2, channels, *sizes]}, {"scale": random(channels), "bias": random(channels)}, opset=21
    )
    result, source = model.graph.outputs[0], model.graph.inputs[0]
    result.type, result.shape = source.type, source.shape
    return model


@pytest.mark.parametrize("sizes", [(2,), (3, 4), (1, 1, 2), (3, 5, 6)])
def test_groups_of_six(sizes):
    assert_rewritten(group_norm(sizes), groups_of_six=1)


@pytest.mark.parametrize("change", [{"sizes": (4, 3)}, {"groups": 3}, {"sizes": ("height", 4)}], ids=str)
def test_other_group_norms_are_left(change):
    assert_left(group_norm(**{"sizes": (4, 4)} | change), "groups_of_six")


@pytest.mark.parametrize("inputs", [1, 2, 4])
@pytest.mark.parametrize("kernel", [1, 3])
def test_few_inputs(inputs, kernel, monkeypatch):
    monkeypatch.setattr(matcher, "LEAST_VOXELS", 1)
    assert_rewritten(convolution((16, 17, 19), inputs, 8, kernel=kernel, bias=inputs > 1), few_inputs=1)


@pytest.mark.parametrize(
    "change",
    [
        {"inputs": 3},
        {"inputs": 8},
        {"outputs": 20},
        {"sizes": (48, 48, 8)},
        {"sizes": (400, 400)},
        {"strides": [2] * 3},
    ],
    ids=str,
)
def test_other_first_layers_are_left(change):
    assert_left(convolution(**{"sizes": (48, 48, 48), "inputs": 1, "outputs": 16} | change), "few_inputs")


@pytest.mark.parametrize(("size", "marks"), [(42, 0), (48, 1), (64, 2)])
def test_only_large_layers_get_our_kernels(size, marks):
    model = convolution([size] * 3, 32, 32)
    assert apply_rewrites(model, ["own_kernels"]) == {"own_kernels": marks}
    assert apply_rewrites(model, ["narrow_convolution"]) == {"narrow_convolution": int(not marks)}


def prelu(slopes):
    return model_of([node("PRelu", "x,slopes", "y")], {"x": ["batch", 3, 5]}, {"slopes": np.float32(slopes)})


@pytest.mark.parametrize("slope", [[0.25], [[[-0.5]]], 1.5])
def test_a_single_slope(slope):
    assert_rewritten(prelu(slope), single_slope=1)


def test_a_slope_for_each_channel_is_left():
    assert_left(prelu([[0.1], [0.2], [0.3]]), "single_slope")


def test_a_replacement_can_be_replaced():
    assert_rewritten(convolution((48, 48, 48), 1, 16, batch=1), few_inputs=1, narrow_convolution=1)


@pytest.mark.parametrize(("batch", "marks"), [(1024, 1), (2**16, 0)])
def test_a_huge_batch_stays_in_tensorrt(batch, marks):
    model = convolution((32, 32), 8, 8, batch=batch)
    assert apply_rewrites(model, ["own_kernels"]) == {"own_kernels": marks}
