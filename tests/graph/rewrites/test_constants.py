import numpy as np
import onnx
import pytest

from tests.graph.rewrites.cases import assert_left, assert_rewritten, model_of, node, operators, random


def test_a_chain_becomes_one_weight():
    nodes = [
        node("Transpose", "w", "t"),
        node("Split", "t", "a,b", num_outputs=2),
        node("Gather", "a,i", "g"),
        node("Clip", "g,,top", "c"),
        node("Mul", "c,c", "m"),
        node("Add", "x,m", "y"),
    ]
    model = model_of(nodes, {"x": ["batch", 5]}, {"w": random(5, 4), "i": 1, "top": np.float32(0.5)})
    assert_rewritten(model, constants=5)
    assert operators(model) == ["Add"] and len(model.graph.initializers) == 1


def test_a_scalar_stays_one():
    nodes = [node("ReduceMax", "w", "m", keepdims=0), node("Add", "x,m", "y")]
    assert_rewritten(model_of(nodes, {"x": []}, {"w": random(3)}), constants=1)


def test_a_computed_weight_lets_the_other_rewrites_match():
    nodes = [node("Neg", "w", "n"), node("ConvTranspose", "x,n", "y", strides=[2, 2])]
    model = model_of(nodes, {"x": [1, 4, 3, 3]}, {"w": random(4, 2, 2, 2)})
    assert_rewritten(model, transposed_convolution=1, constants=1)


def test_an_output_keeps_its_node():
    model = model_of([node("Neg", "w", "n"), node("Abs", "n", "y")], {}, {"w": random(3)})
    assert_rewritten(model, constants=1)
    assert operators(model) == ["Abs"]


@pytest.mark.parametrize(
    ("op_type", "other"), [("Expand", [8192, 8192]), ("Tile", [8192, 1]), ("Sub", np.ones((8192, 1), np.float32))]
)
def test_a_large_broadcast_is_left(op_type, other):
    nodes = [node(op_type, "w,other", "large"), node("Add", "x,large", "y")]
    assert_left(model_of(nodes, {"x": [1]}, {"w": random(1, 8192), "other": other}), "constants")


def test_a_large_weight_is_folded(monkeypatch):
    monkeypatch.setattr("monai_trt.graph.rewrites.constants.MAX_GROWTH_BYTES", 0)
    nodes = [node("Transpose", "w", "t"), node("MatMul", "x,t", "y")]
    assert_rewritten(model_of(nodes, {"x": [2, 8]}, {"w": random(4, 8)}), constants=1)


def test_noise_is_left():
    nodes = [node("RandomNormalLike", "w", "noise"), node("Add", "x,noise", "y")]
    assert_left(model_of(nodes, {"x": [3]}, {"w": random(3)}), "constants")


def test_a_weight_that_an_input_overrides_is_left():
    assert_left(model_of([node("Neg", "w", "n"), node("Abs", "n", "y")], {"w": [3]}, {"w": random(3)}), "constants")


def test_what_onnx_runtime_cannot_return_is_left():
    nodes = [
        node("Cast", "w", "low", to=onnx.TensorProto.BFLOAT16),
        node("Cast", "low", "high", to=onnx.TensorProto.FLOAT),
        node("Add", "x,high", "y"),
    ]
    assert_left(model_of(nodes, {"x": [3]}, {"w": random(3)}), "constants")
