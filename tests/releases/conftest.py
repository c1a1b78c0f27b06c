import shutil

import pytest
import torch


@pytest.fixture
def stored(request):
    """The pickle of the release that the test's module names as STORED."""
    return torch.load(request.module.STORED / "hooked.pt", weights_only=False)


@pytest.fixture
def folder(request, tmp_path):
    """A copy of that release's files."""
    return shutil.copytree(request.module.STORED, tmp_path / "stored")


@pytest.fixture
def on_cpu(monkeypatch, tmp_path_factory):
    """A seed's noise, and so its stamp, belongs to the kind of device. These tests share the demo's plans."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache-of-releases"))
