"""Over an automatic range, a graph is right at every size that it admits. Nothing is verified at run time here."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.export.formulas import Formulas
from tests.helpers import DEVICE, assert_same, rand, record

# Each group should have one range. Its functions act differently at some sizes, without a branch in Python.
SIZE_SENSITIVE = {
    "pooling": {
        "maximum": lambda x, y: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        "average": lambda x, y: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        "global": lambda x, y: F.adaptive_avg_pool2d(x, 1) + F.adaptive_max_pool2d(y, 1),
        "strided": lambda x, y: F.conv2d(x, y.new_ones(2, 2, 3, 3), stride=2, padding=1),
    },
    "resizing": {
        "doubled": lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        "to a size": lambda x, y: F.interpolate(x, (7, 5), mode="bilinear"),
        "back": lambda x, y: F.interpolate(F.max_pool2d(x, 3, 2, 1), y.shape[2:]),
        "to the corners": lambda x, y: F.interpolate(x[..., ::2], y.shape[2:], mode="bilinear", align_corners=True),
    },
    "slices": {
        "beyond the end": lambda x, y: x[..., :9, -5:],
        "steps": lambda x, y: x[..., ::3, ::2],
        "padded to a multiple": lambda x, y: F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 8)),
        "edges": lambda x, y: F.pad(x, (2, 1, 0, 3), "replicate"),
        "rolled": lambda x, y: x.roll((-3, 5), (2, 3)),
        "flipped": lambda x, y: x.flip(2, 3),
    },
    "reductions": {
        "broadcast": lambda x, y: x - y.mean(2, keepdim=True),
        "by size": lambda x, y: x.sum((2, 3)) / x.shape[2] + x.shape[3] // 2,
        "softmax": lambda x, y: x.flatten(2).softmax(-1),
        "positions": lambda x, y: x + torch.arange(x.shape[3], device=x.device) % 3,
    },
}
# These may need several plans, or raise.
BRANCHING = {
    "squeeze": lambda x, y: x.squeeze().sum(1),
    "adaptive": lambda x, y: F.adaptive_avg_pool2d(x, (3, 2)),
    "branch": lambda x, y: x.sin() if x.shape[2] > x.shape[3] else x.cos(),
    "norm": lambda x, y: F.instance_norm(x) + y,
    "reflected": lambda x, y: F.pad(x, (2, 2, 2, 2), "reflect"),
    "unpadded": lambda x, y: F.conv2d(x, y.new_ones(2, 2, 3, 3)),
}


def sizes(count):
    draw = random.Random(0).randint
    return [(12, 10), (9, 14), (1, 1), (1, 7), (6, 1), (2, 2), *((draw(2, 40), draw(2, 40)) for _ in range(count))]


def answered(model, shapes):
    """Compares each answer or error with PyTorch's, and returns the number of answers."""
    count = 0
    for shape in shapes:
        x, y = rand(1, 2, *shape), rand(1, 2, *shape)
        try:
            expected = model.orig_forward(x, y)
        except (RuntimeError, ValueError, IndexError) as error:
            with pytest.raises(type(error)):
                model(x, y)
        else:
            for name, actual in model(x, y).items():
                assert torch.allclose(actual, expected[name], 1e-3, 1e-3), (name, shape)
                assert_same(actual, expected[name])
            count += 1
    assert (record(model).engine_calls, record(model).fallback_calls) == (count, 0)
    return count


@pytest.mark.parametrize("group", SIZE_SENSITIVE)
def test_operators(hook, group):
    model = hook(Formulas(SIZE_SENSITIVE[group]), verify=False)
    drawn = 6 if DEVICE.type == "cuda" else 60  # TensorRT-RTX compiles for a second at each size
    assert answered(model, sizes(drawn)) == drawn + 6
    assert record(model).builds <= 2 + 4  # the sizes with a 1 or a 2 may have plans of their own


@pytest.mark.parametrize("name", BRANCHING)
def test_branches_and_errors(hook, name):
    assert answered(hook(Formulas({name: BRANCHING[name]}), verify=False), sizes(3)) >= 5


# Each with sizes at which fp32 falls on the other side of a whole number.
FRACTIONS = {
    "mask": (lambda x, y: x * (torch.arange(x.shape[3], device=x.device).type_as(x) < x.shape[3] * 0.3), (90, 100)),
    "slices": (lambda x, y: x[..., torch.linspace(0, x.shape[3] - 1, 31).long()], (9, 65)),
    "steps": (lambda x, y: x + torch.arange(0, 1, 1 / x.shape[3]).sum(), (25,)),
}


@pytest.mark.parametrize("name", FRACTIONS)
def test_no_range_rounds_a_fraction_of_a_size(hook, name):
    formula, widths = FRACTIONS[name]
    answered(hook(Formulas({name: formula}), verify=False), [(2, width) for width in (20, 23, *widths)])


def test_chunks_of_a_dynamic_axis_have_a_range(hook):
    formulas = {
        "halves": lambda x, y: torch.sub(*torch.cat([x, y], 2).chunk(2, 2)),
        "last": lambda x, y: x.chunk(3, -1)[-1],
    }
    model = hook(Formulas(formulas), verify=False)
    answered(model, [(4, 10), (5, 12), (9, 7), (2, 20), (3, 4)])
    assert record(model).builds == 3  # a width of 4 gives only two chunks


def test_a_fraction_that_scales_or_is_exact_keeps_its_range(hook):
    formulas = {
        "scale": lambda x, y: (x * x.shape[3] ** -0.5 > y).float() + 1,
        "half": lambda x, y: x * (torch.arange(x.shape[3], device=x.device) < x.shape[3] * 0.5),
        "thirds": lambda x, y: F.pad(x, (0, math.ceil(x.shape[3] / 3) * 3 - x.shape[3])),
    }
    model = hook(Formulas(formulas), verify=False)
    answered(model, [(2, width) for width in (20, 23, 90, 25)])
    assert record(model).builds == 2
