import itertools

import onnx_ir as ir
import pytest

from tests.graph.rewrites.cases import (
    LINEAR,
    NEAREST,
    SIZES,
    assert_left,
    assert_rewritten,
    model_of,
    node,
    operators,
    resize,
)

both = pytest.mark.parametrize(("name", "settings"), [("linear_upsampling", LINEAR), ("nearest_upsampling", NEAREST)])


@both
@pytest.mark.parametrize("sizes", [(3,), *SIZES])
def test_scales(name, settings, sizes):
    model = resize(sizes, settings)
    assert_rewritten(model, **{name: 1})
    assert "Resize" not in operators(model)


@both
def test_sizes(name, settings):
    model = model_of([node("Resize", "x,,,s", "y", **settings)], {"x": [2, 4, 3, 5]}, {"s": [2, 4, 6, 10]})
    assert_rewritten(model, **{name: 1})


@both
@pytest.mark.parametrize("sizes", [[2, 4, 6, 11], [4, 4, 6, 10]])
def test_other_sizes_are_left(name, settings, sizes):
    assert_left(model_of([node("Resize", "x,,,s", "y", **settings)], {"x": [2, 4, 3, 5]}, {"s": sizes}), name)


@pytest.mark.parametrize(
    ("transformation", "rounding"),
    list(
        itertools.product(
            ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"],
            ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
        )
    ),
)
def test_only_coordinates_that_agree(transformation, rounding):
    settings = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    centred = "half_pixel" in transformation
    repeats = "round" in rounding if centred else transformation == "asymmetric" and "floor" in rounding
    assert_rewritten(resize((4, 5), settings, mode="linear"), linear_upsampling=centred, nearest_upsampling=0)
    assert_rewritten(resize((4, 5), settings, mode="nearest"), linear_upsampling=0, nearest_upsampling=repeats)


@both
@pytest.mark.parametrize(
    "change",
    [
        {"scales": [1, 1, 2, 1]},
        {"scales": [1, 1, 3, 3]},
        {"scales": [1, 1, 2.1, 2]},
        {"scales": [1, 2, 2, 2]},
        {"scales": [2, 1, 2, 2]},
        {"axes": [2, 3, 0, 1]},
        {"mode": "cubic"},
        {"antialias": 1},
        {"exclude_outside": 1},
        {"sizes": (4, "width")},
    ],
    ids=str,
)
def test_other_settings_are_left(name, settings, change):
    assert_left(resize(**{"sizes": (4, 4), "settings": settings} | change), name)


@both
def test_integers_are_left(name, settings):
    model = resize((4, 4), settings)
    model.graph.inputs[0].dtype = model.graph.outputs[0].dtype = ir.DataType.UINT8
    assert_left(model, name)
