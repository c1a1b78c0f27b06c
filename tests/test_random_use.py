"""Random signatures and random sequences of use, beside an unhooked copied."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from monai_trt import ShapeError, release, status, trt_compile
from tests.helpers import DEVICE, assert_same, rand


class Mixer(nn.Module):
    """Every leaf, and its place in the call, changes the result."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x, /, first=None, *rest, last="plain", **named):
        total = self.norm(self.linear(x))
        for place, leaf in enumerate(tree_leaves([first, rest, last, named]), 1):
            total = total + place * (len(leaf) if isinstance(leaf, str) else 0.5 if leaf is None else leaf)
        return tree_map_only(torch.Tensor, lambda tensor: tensor * total, {"rest": rest, "named": named}), total


TENSOR = object()


def random_value(rng, depth=0):
    kind = rng.choice(["tensor", "tensor", "constant", "float", *(["list", "tuple", "dict"] if depth < 2 else [])])
    items = (
        [random_value(rng, depth + 1) for _ in range(rng.randint(0, 2))] if kind in ("list", "tuple", "dict") else []
    )
    return {
        "tensor": TENSOR,
        "constant": rng.choice([None, True, 3, "word"]),
        "float": rng.random(),
        "list": items,
        "tuple": tuple(items),
        "dict": dict(zip(rng.sample(["a", "b c", "0"], len(items)), items, strict=True)),
    }[kind]


def random_signature(rng):
    keywords = rng.sample(["last", "one", "x", "rest_0"], rng.randint(0, 3))
    return [random_value(rng) for _ in range(rng.randint(0, 3))], {name: random_value(rng) for name in keywords}


@pytest.mark.parametrize("seed", range(6))
def test_equal_or_a_clear_error(base, seed):
    rng = random.Random(seed)
    options = {"precision": "fp32", "dynamic_batchsize": [1, 2, 4] if seed % 2 else None}
    copied = Mixer().to(DEVICE).eval()
    model = trt_compile(copy.deepcopy(copied), base, options)
    signatures, batch, engine_calls = [random_signature(rng) for _ in range(2)], 2, 0

    for action in [
        "call",
        *rng.sample(["call", "call", "shape", "weights", "mode", "mode", "release", "restart"] * 2, 12),
    ]:
        if action == "shape":
            batch = rng.choice([2, 3, 5])
        elif action == "weights":
            weights = Mixer().state_dict()
            model.load_state_dict(weights), copied.load_state_dict(weights)
        elif action == "mode":
            model.train(not copied.training), copied.train(not copied.training)
        elif action == "release":
            release(model)
        elif action == "restart":
            model = trt_compile(copy.deepcopy(copied), base, options)

        args, kwargs = torch.utils._pytree.tree_map(
            lambda leaf, n=batch: rand(n, 4) if leaf is TENSOR else leaf, rng.choice(signatures)
        )
        x, before = rand(batch, 4), status(model)[0].engine_calls
        if batch == 5 and options["dynamic_batchsize"] and not copied.training:
            with pytest.raises(ShapeError):
                model(x, *args, **kwargs)
            continue
        assert_same(model(x, *args, **kwargs), copied(x, *args, **kwargs))
        assert status(model)[0].engine_calls - before == (not copied.training)
        engine_calls += not copied.training
    assert engine_calls
