import numpy as np
import pytest

from tests.graph.rewrites.cases import assert_left, assert_rewritten, model_of, node, random


def attention(keys=7, bias=None, axis=-1, shape=None, outputs=("y",), perm=(0, 1, 3, 2)):
    """Like Swin's: a bias for each head, and a mask for each window, which hides keys with -100."""
    weights = {"bias": random(*(bias or (3, 5, keys))), "mask": np.float32(-100 * (random(2, 1, 5, keys) > 0))}
    weights |= {"windows": np.int64(shape or [-1, 2, 3, 5, keys]), "back": np.int64([4, 3, 5, -1])}
    if shape:
        weights["mask"] = random(*shape)
    nodes = [
        node("Transpose", "k", "t", perm=perm),
        node("MatMul", "q,t", "scores"),
        node("Add", "scores,bias", "biased"),
        node("Reshape", "biased,windows", "apart"),
        node("Add", "apart,mask", "masked"),
        node("Reshape", "masked,back", "together"),
        node("Softmax", "together", "shares", axis=axis),
        node("MatMul", "shares,v", "y"),
    ]
    key = np.array([4, 3, 6, keys])[np.argsort(perm)].tolist()
    return model_of(nodes, {"q": [4, 3, 5, 6], "k": key, "v": [4, 3, keys, 2]}, weights, outputs)


@pytest.mark.parametrize("keys", [1, 7, 9, 49])
@pytest.mark.parametrize("perm", [(0, 1, 3, 2), (0, 2, 3, 1)])
def test_the_added_keys_get_no_share(keys, perm):
    model = attention(keys, perm=perm)
    assert_rewritten(model, aligned_keys=1)
    assert [item.outputs[0].shape[-1] % 8 for item in model.graph if item.op_type == "Softmax"] == [0]


@pytest.mark.parametrize(
    "change",
    [{"keys": 16}, {"axis": 2}, {"bias": (3, 5, 1)}, {"shape": [4, 3, 7, 5]}, {"outputs": ("y", "shares")}],
    ids=str,
)
def test_other_softmaxes_are_left(change):
    assert_left(attention(**change), "aligned_keys")


def test_attention_without_a_bias_is_left():
    nodes = [node("MatMul", "q,k", "scores"), node("Softmax", "scores", "shares"), node("MatMul", "shares,v", "y")]
    assert_left(model_of(nodes, {"q": [5, 6], "k": [6, 7], "v": [7, 2]}, {}), "aligned_keys")
