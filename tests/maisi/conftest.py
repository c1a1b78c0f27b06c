import pytest
import torch

from monai_trt.maisi.definitions import read_definition
from monai_trt.maisi.networks import Networks


@pytest.fixture
def demo():
    return read_definition("demo")


@pytest.fixture
def networks(demo):
    return Networks(demo, torch.device("cpu")).requires_grad_(False)
