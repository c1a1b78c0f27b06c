"""Many small functions in one module, so that one export serves them all."""

import torch
from torch import nn

from tests.helpers import DEVICE, TOLERANCE, rand, record

VALUES = {
    "ordinary": lambda x: x,
    "zero": lambda x: x * 0,
    "constant": lambda x: x * 0 - 1024,
    "huge": lambda x: x * 1e4,
    "small": lambda x: x * 1e-2,
    "tiny": lambda x: x * 1e-9,
    "below zero": lambda x: x - 20,
    "far below zero": lambda x: x - 300,
    "far above zero": lambda x: x + 300,
    "whole": lambda x: (3 * x).round(),
}


class Formulas(nn.Module):
    def __init__(self, formulas):
        super().__init__()
        self.formulas = formulas

    def forward(self, x, y):
        return {name: formula(x, y) for name, formula in self.formulas.items()}


def pairs(*shape):
    return {kind: (change(rand(*shape)), change(rand(*shape))) for kind, change in VALUES.items()}


def misses(model, cases, tolerance=TOLERANCE, dtype=torch.float32):
    """Where the engines of a hooked `Formulas` differ from PyTorch in this dtype."""
    found = {}
    for kind, (x, y) in cases.items():
        with torch.no_grad():
            results = model(x.to(DEVICE), y.to(DEVICE))
        for name, formula in model.formulas.items():
            got, wanted = results[name].double(), formula(x.to(DEVICE, dtype), y.to(DEVICE, dtype)).double()
            assert got.shape == wanted.shape and wanted.isfinite().all(), (name, kind)
            if not (error := float((got - wanted).norm() / wanted.norm().clamp_min(1e-30))) <= tolerance:
                found[name, kind] = error
    assert (record(model).engine_calls, record(model).fallback_calls) == (len(cases), 0)
    return found
