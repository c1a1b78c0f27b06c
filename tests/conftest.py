import gc
import logging
import os
import sys

import pytest
import torch

from monai_trt import trt_compile
from tests.helpers import DEVICE


def pytest_configure(config):
    logging.getLogger("torch.__trace").setLevel(logging.WARNING)  # it fills failure reports with empty lines
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def _survivors_frozen():
    """Otherwise a seventh of the time goes into searching the imported modules and torch's caches for garbage."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def _seeded_and_isolated(tmp_path_factory, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delitem(sys.modules, "numba.cuda", raising=False)  # torch's OpInfo imports it, which puts captures off
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))


@pytest.fixture
def steady_times(monkeypatch):
    """Builds give their speed-up even while other tests keep the machine busy."""
    monkeypatch.setattr("monai_trt.builder.speed._is_steady", lambda times: True)


@pytest.fixture
def base(tmp_path):
    return str(tmp_path / "model.pt")


@pytest.fixture
def hook(base):
    """Hooks a model on the test device, in fp32 unless told otherwise."""

    def hook(model, submodule=None, **args):
        return trt_compile(model.to(DEVICE).eval(), base, {"precision": "fp32", **args}, submodule)

    return hook
