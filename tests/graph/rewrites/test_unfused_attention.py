import numpy as np
import pytest

from tests.graph.rewrites.cases import assert_left, assert_rewritten, model_of, node, operators, random

SHAPES = {"q": ["batch", 2, 5, 4], "k": ["batch", 2, 7, 4], "v": ["batch", 2, 7, 3]}


@pytest.mark.parametrize("attributes", [{}, {"scale": 0.7}, {"is_causal": 1}])
@pytest.mark.parametrize("mask", [None, float, bool])
def test_it_keeps_the_values(attributes, mask):
    bias = random(5, 7)
    weights = {} if mask is None else {"m": bias if mask is float else (bias > 0) | (np.arange(7) == 0)}
    layer = node("Attention", ",".join([*SHAPES, *weights]), "y", **attributes)
    assert_rewritten(model := model_of([layer], SHAPES, weights, opset=23), unfused_attention=1)
    assert "Attention" not in operators(model)


def test_shared_key_heads_are_left():
    shapes = SHAPES | {"q": ["batch", 4, 5, 4]}
    assert_left(model_of([node("Attention", "q,k,v", "y")], shapes, {}, opset=23), "unfused_attention")
