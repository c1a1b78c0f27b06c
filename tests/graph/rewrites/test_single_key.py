import pytest

from tests.graph.rewrites.cases import assert_left, assert_rewritten, model_of, node, operators


def attention(inputs="q,k,v", keys=1, key_heads=2, **attributes):
    shapes = {
        "q": ["batch", 2, 5, 4],
        "k": ["batch", key_heads, keys, 4],
        "v": ["batch", key_heads, keys, 6],
        "mask": [5, keys],
    }
    given = {name: shapes[name] for name in inputs.split(",")}
    return model_of([node("Attention", inputs, "y", **attributes)], given, {}, opset=23)


@pytest.mark.parametrize("attributes", [{}, {"scale": 3.0}, {"is_causal": 1}], ids=str)
def test_one_key(attributes):
    assert_rewritten(model := attention(**attributes), single_key=1)
    assert operators(model) == ["Expand"]


@pytest.mark.parametrize("change", [{"keys": 2}, {"keys": "keys"}, {"key_heads": 1}, {"inputs": "q,k,v,mask"}], ids=str)
def test_other_attention_is_left(change):
    assert_left(attention(**change), "single_key")
