import numpy as np
import pytest

from tests.graph.rewrites.cases import assert_left, assert_rewritten, model_of, node, random


def block(index=0, axis=1, tokens=8, outputs=("y",), norm_axis=-1, other="w"):
    """The end of a transformer's block. `mixed` is made of all tokens, and `places` differs between them."""
    nodes = [
        node("Softmax", "x", "mixed", axis=1),
        node("Add", "mixed,places", "stream"),
        node("LayerNormalization", "stream,scale", "normed", axis=norm_axis),
        node("MatMul", f"normed,{other}", "product"),
        node("Mul", "product,shared", "scaled"),
        node("Add", "scaled,stream", "total"),
        node("Gather", "total,index", "y", axis=axis),
    ]
    inputs = {"x": ["batch", tokens, 8], "places": [tokens, 8], "shared": ["batch", 1, 8]}
    weights = {"scale": random(8), "index": np.int64(index)} | ({"w": random(8, 8)} if other == "w" else {})
    return model_of(nodes, inputs, weights, outputs)


def tokens_of(model, op_type):
    return next(each.outputs[0].shape[1] for each in model.graph if each.op_type == op_type)


@pytest.mark.parametrize("change", [{}, {"index": -1}, {"index": 2, "axis": -2, "tokens": "tokens"}], ids=str)
def test_only_the_chosen_token_passes_the_last_layers(change):
    assert_rewritten(model := block(**change), single_token=1)
    assert tokens_of(model, "LayerNormalization") == tokens_of(model, "MatMul") == 1


@pytest.mark.parametrize(
    "change", [{"outputs": ("y", "stream")}, {"outputs": ("y", "normed")}, {"norm_axis": 1}], ids=str
)
def test_it_stops_where_all_tokens_are_needed(change):
    assert_rewritten(model := block(**change), single_token=1)
    assert (tokens_of(model, "Add"), tokens_of(model, "MatMul")) == (8, 1)


@pytest.mark.parametrize(
    "change", [{"axis": 2}, {"index": [0, 1]}, {"outputs": ("y", "total")}, {"other": "x"}], ids=str
)
def test_other_choices_are_left(change):
    assert_left(block(**change), "single_token")
