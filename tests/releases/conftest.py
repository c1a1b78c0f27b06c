import pytest
import torch


@pytest.fixture
def on_cpu(monkeypatch):
    """A seed's noise, and so its stamp, belongs to the kind of device."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
