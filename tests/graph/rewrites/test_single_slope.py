import numpy as np
import pytest

from tests.graph.rewrites.cases import assert_left, assert_rewritten, model_of, node


def prelu(slopes):
    return model_of([node("PRelu", "x,slopes", "y")], {"x": ["batch", 3, 5]}, {"slopes": np.float32(slopes)})


@pytest.mark.parametrize("slope", [[0.25], [[[-0.5]]], 1.5])
def test_a_single_slope(slope):
    assert_rewritten(prelu(slope), single_slope=1)


def test_a_slope_for_each_channel_is_left():
    assert_left(prelu([[0.1], [0.2], [0.3]]), "single_slope")
