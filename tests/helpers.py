"""The suite runs on TensorRT where there is a GPU, and on ONNX Runtime elsewhere."""

import copy
import dataclasses
import logging
import os
import subprocess
import sys
import textwrap
from concurrent.futures import Executor, Future
from pathlib import Path

import pytest
import torch
from monai.data import MetaTensor
from torch import nn

from monai_trt import status, uncompile

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
BACKEND = "tensorrt" if DEVICE.type == "cuda" else "onnxruntime"
TOLERANCE = 5e-3 if DEVICE.type == "cuda" else 1e-4  # PyTorch's CUDA convolutions use TF32
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA GPU to run TensorRT engines")

needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs an H100 or H200"
)


class ThisThread(Executor):
    def submit(self, function, /, *args):
        future = Future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future


THREADS = ThisThread()


class Net(nn.Module):
    """A linear layer, with `function(self, ...)` as its forward()."""

    def __init__(self, function=None):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        if function:
            self.forward = function.__get__(self)

    def forward(self, x):
        return self.linear(x).tanh()


def rand(*shape, **options):
    return torch.randn(shape or (2, 4), device=DEVICE, **options)


def unhooked(model):
    return uncompile(copy.deepcopy(model))


def record(model, name=""):
    return next(record for record in status(model) if record.name == name)


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "monai_trt" and r.levelno == logging.WARNING]


def assert_same(actual, expected, tolerance=TOLERANCE):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.device) == (expected.dtype, expected.shape, expected.device)
        if isinstance(expected, MetaTensor):
            assert torch.equal(actual.affine, expected.affine)
            assert (repr(actual.meta), actual.is_batch) == (repr(expected.meta), expected.is_batch)
            assert actual.applied_operations == expected.applied_operations
        got, wanted = (tensor.detach().as_subclass(torch.Tensor).double() for tensor in (actual, expected))
        assert (got - wanted).norm() <= tolerance * wanted.norm()
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected), tolerance)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert actual == expected


def check(model, /, *args, _tolerance=TOLERANCE, _engines=1, **kwargs):
    """Calls a hooked model, and asserts that engines ran and gave what PyTorch gives."""
    with torch.no_grad():
        expected = unhooked(model).forward(*args, **kwargs)
        before = sum(record.engine_calls for record in status(model))
        actual = model.forward(*args, **kwargs)
    assert sum(record.engine_calls for record in status(model)) - before == _engines
    assert_same(actual, expected, _tolerance)
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(expected) if isinstance(leaf, torch.Tensor)]
    assert not tensors or any(tensor.count_nonzero() or not tensor.numel() for tensor in tensors)
    return actual


def start_python(code, *args, cwd=None):
    root = str(Path(__file__).parents[1])
    env = os.environ | {"PYTHONPATH": os.pathsep.join([root, os.environ.get("PYTHONPATH", "")]), "OMP_NUM_THREADS": "1"}
    less_collection = "import gc; gc.set_threshold(10_000)\n"  # as in conftest.py
    command = [sys.executable, "-c", less_collection + textwrap.dedent(code), *map(str, args)]
    return subprocess.Popen(command, env=env, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def output_of(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out.strip()
