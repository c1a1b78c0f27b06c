import pytest

from tests.graph.rewrites.cases import (
    LINEAR,
    NEAREST,
    SIZES,
    assert_left,
    assert_rewritten,
    operators,
    resize_and_convolution,
)

both = pytest.mark.parametrize(
    ("name", "settings"), [("linear_into_convolution", LINEAR), ("nearest_into_convolution", NEAREST)]
)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("sizes", SIZES)
def test_nearest(sizes, bias):
    model = resize_and_convolution(sizes, NEAREST, bias=bias)
    assert_rewritten(model, nearest_upsampling=0, nearest_into_convolution=1, linear_into_convolution=0)
    assert operators(model) == ["ConvTranspose"]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("sizes", [(7,), *SIZES])
def test_linear(sizes, bias):
    model = resize_and_convolution(sizes, LINEAR, bias=bias)
    assert_rewritten(model, linear_into_convolution=1, nearest_into_convolution=0)
    assert "Resize" not in operators(model)


def test_the_doubled_tensor_is_an_output_too():
    model = resize_and_convolution((3, 4), NEAREST, outputs=["y", "u"])
    assert_rewritten(model, nearest_into_convolution=1, nearest_upsampling=1)
    assert_left(resize_and_convolution((3, 4), LINEAR, outputs=["y", "u"]), "linear_into_convolution")


@both
@pytest.mark.parametrize(
    "change",
    [
        {"kernel": 1},
        {"kernel": 5},
        {"strides": [1, 2]},
        {"dilations": [2, 1]},
        {"pads": [1, 1, 0, 1]},
        {"pads": None},
        {"group": 2},
    ],
    ids=str,
)
def test_other_convolutions_are_left(name, settings, change):
    assert_left(resize_and_convolution(**{"sizes": (4, 4), "settings": settings} | change), name)


def test_a_linear_doubling_of_a_changing_size_is_left():
    assert_left(resize_and_convolution((4, "width"), LINEAR), "linear_into_convolution")


@both
def test_aligned_corners_are_left(name, settings):
    assert_left(resize_and_convolution((4, 4), settings | {"coordinate_transformation_mode": "align_corners"}), name)
