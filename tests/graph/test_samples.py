"""Which graphs are proven to keep a batch's samples apart."""

import pytest
import torch
from monai.networks.nets import BasicUNet, DynUNet, SegResNet
from torch import nn

from monai_trt.graph.samples import separates_samples
from tests.graphs import export
from tests.helpers import Net, rand

MIXING = {
    "a minimum": lambda x: x - x.min(),
    "a mean": lambda x: x - x.mean(0, keepdim=True),
    "a softmax": lambda x: x.softmax(0),
    "a flip": lambda x: x.flip(0),
    "a roll": lambda x: x.roll(1, 0),
    "a transpose": lambda x: x.transpose(0, 1),
    "a broadcast": lambda x: x + x.sum((1, 2, 3)),
    "a shift": lambda x: nn.functional.pad(x, [0] * 6 + [1, -1]),
    "a product": lambda x: torch.ones(4, 4, device=x.device) @ x.flatten(1),
    "a batch's norm": lambda x: nn.functional.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_never_proven_apart(name):
    model = Net(lambda self, x: MIXING[name](x))
    assert not separates_samples(export(model, {"x": rand(4, 4, 4, 4)}, "fp32")[0].model.graph)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4] * 3),
        lambda: SegResNet(2, blocks_down=(1, 1), blocks_up=(1,)),
        lambda: BasicUNet(2, features=(4,) * 6),
    ],
    ids=["DynUNet", "SegResNet", "BasicUNet"],
)
def test_segmenters_are(make):
    assert separates_samples(export(make(), {"x": rand(3, 1, 32, 32)}, "fp16")[0].model.graph)
