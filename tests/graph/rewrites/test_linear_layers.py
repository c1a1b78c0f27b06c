"""Patch embeddings that become linear layers, and the projections of attention that become one."""

import numpy as np
import pytest

from tests.graph.rewrites.cases import assert_left, assert_rewritten, model_of, node, operators, random


def patches(sizes, patch, bias=True, **attributes):
    weights = {"w": random(5, 2, *patch), **({"b": random(5)} if bias else {})}
    layer = node("Conv", ",".join(["x", *weights]), "y", **{"strides": patch, **attributes})
    return model_of([layer], {"x": ["batch", 2, *sizes]}, weights)


@pytest.mark.parametrize(("sizes", "patch", "bias"), [((16, 42), (8, 14), True), ((4, 12, 10), (4, 4, 5), False)])
def test_patches(sizes, patch, bias):
    assert_rewritten(model := patches(sizes, patch, bias), patch_embedding=1)
    assert "Conv" not in operators(model)


@pytest.mark.parametrize(("flat", "transposes"), [([1, 5, 4], 2), ([1, 4, 5], 4)])
def test_patches_that_become_tokens_again_are_not_moved(flat, transposes):
    nodes = [
        node("Conv", "x,w", "image", strides=[8, 8]),
        node("Reshape", "image,flat", "rows"),
        node("Transpose", "rows", "y", perm=[0, 2, 1]),
        node("Reshape", "vector,flat", "other"),
        node("Transpose", "other", "z", perm=[0, 2, 1]),
    ]
    inputs, weights = {"x": [1, 2, 16, 16], "vector": [20]}, {"w": random(5, 2, 8, 8), "flat": np.array(flat)}
    model = model_of(nodes, inputs, weights, ("y", "z"))
    assert_rewritten(model, patch_embedding=1)
    assert operators(model).count("Transpose") == transposes


@pytest.mark.parametrize(
    "change",
    [{"sizes": (16, 17)}, {"sizes": (16, "width")}, {"patch": (4, 4)}, {"strides": (4, 8)}, {"pads": [4] * 4}],
    ids=str,
)
def test_other_convolutions_are_left(change):
    assert_left(patches(**{"sizes": (16, 16), "patch": (8, 8), **change}), "patch_embedding")


def attention(sources="xxx", biased="qv", outputs=("y",)):
    nodes, weights = [], {}
    for name, source, size in zip("qkv", sources, (4, 4, 6), strict=True):
        weights |= {f"{name}w": random(8, 2 * size), f"{name}s": np.array([0, 0, 2, size])}
        nodes.append(node("MatMul", f"{source},{name}w", f"{name}0" if name in biased else f"{name}1"))
        if name in biased:
            weights[f"{name}b"] = random(2 * size)
            nodes.append(node("Add", f"{name}0,{name}b", f"{name}1"))
        nodes += [
            node("Reshape", f"{name}1,{name}s", f"{name}2"),
            node("Transpose", f"{name}2", name, perm=[0, 2, 1, 3]),
        ]
    inputs = {source: ["batch", 5, 8] for source in sources}
    return model_of([*nodes, node("Attention", "q,k,v", "y")], inputs, weights, outputs, opset=23)


@pytest.mark.parametrize("biased", ["", "qv", "qkv"])
def test_three_projections_become_one(biased):
    assert_rewritten(model := attention(biased=biased), joint_projection=1)
    assert (operators(model).count("MatMul"), operators(model).count("Add")) == (1, bool(biased))


@pytest.mark.parametrize("change", [{"sources": "xzz"}, {"outputs": ("y", "q0")}, {"outputs": ("y", "k1")}], ids=str)
def test_other_projections_are_left(change):
    assert_left(attention(**change), "joint_projection")
