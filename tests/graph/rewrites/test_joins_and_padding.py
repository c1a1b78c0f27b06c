import numpy as np

from tests.graph.rewrites.cases import assert_left, assert_rewritten, model_of, node, operators


def padded(widths):
    nodes = [node("Pad", "x,widths", "padded", mode="edge"), node("Relu", "padded", "y")]
    return model_of(nodes, {"x": ["batch", 3, 5]}, {"widths": np.int64(widths)})


def test_padding_by_nothing_is_dropped():
    assert_rewritten(model := padded([0] * 6), empty_padding=1)
    assert operators(model) == ["Relu"]


def test_a_shift_by_padding_is_left():
    assert_left(padded([0, 0, 1, 0, 0, -1]), "empty_padding")


def joins(parts, axis=1):
    nodes = [node("Concat", "a,b", "first", axis=1), node("Concat", parts, "y", axis=axis)]
    return model_of(nodes, {name: ["batch", 2, 2] for name in "abc"}, {}, outputs=("first", "y"))


def test_a_join_builds_on_an_earlier_one():
    assert_rewritten(model := joins("a,b,c"), growing_joins=1)
    assert [len(each.inputs) for each in model.graph] == [2, 2]


def test_a_join_in_another_order_or_along_another_axis_is_left():
    assert_left(joins("b,a,c"), "growing_joins")
    assert_left(joins("a,b,c", axis=2), "growing_joins")
