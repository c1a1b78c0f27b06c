"""A simple graph is lowered without a second trace, and comes out as from torch's own way."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from monai_trt.export import translation
from monai_trt.export.lowering import lower
from monai_trt.export.quiet import quiet
from monai_trt.plan.target import SAFE_OPSET, Target
from tests.helpers import Net, check, rand, record


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.transposed, self.table = nn.ConvTranspose2d(4, 4, 2, 2), nn.Embedding(3, 4)

    def forward(self, x, labels):
        y = F.dropout(self.norm(self.convolution(x)).relu_(), training=False)
        y += self.table(labels)[:, :, None, None] * 2
        first, second = (self.transposed(y) + F.interpolate(y, scale_factor=2)).chunk(2, 1)
        tokens = (first * second).flatten(2).transpose(1, 2).contiguous()
        return tokens.softmax(-1), F.adaptive_avg_pool2d(y, 1).squeeze([-1]).to(torch.float16), labels / 2


@pytest.fixture
def lowered(monkeypatch):
    """Whether each graph so far was simple."""
    results = []

    def noting(*args):
        results.append((graph := lower(*args)) is not None)
        return graph

    monkeypatch.setattr(translation, "lower", noting)
    return results


def nodes_of(sizes):
    with quiet(bool(sizes)), torch.no_grad():
        inputs = torch.zeros(2, 2, 6, 8), torch.tensor([0, 1])
        program = torch.export.export(Layers().eval(), inputs, dynamic_shapes=(sizes, {}))
        model = translation.to_onnx(program, Target(SAFE_OPSET, {}), translation.NO_STEPS, bool(sizes))
    return sorted((node.op_type, str(node.outputs[0].type), str(node.outputs[0].shape)) for node in model.graph)


@pytest.mark.parametrize("sizes", [{}, dict.fromkeys((2, 3), torch.export.Dim.AUTO)], ids=["fixed", "dynamic"])
def test_common_layers_give_the_same_nodes_either_way(sizes, lowered, monkeypatch):
    ours = nodes_of(sizes)
    assert lowered == [True]
    monkeypatch.setattr(translation, "lower", lambda *_: None)
    assert ours == nodes_of(sizes)


def through_a_view(y):
    y[:, :2].relu_()
    return y


def under_a_view(y):
    view = y.t()
    y.add_(1)
    return view * 2


def after_dropout(y):
    view = y[0]
    F.dropout(y, training=False).mul_(3)
    return view + 1


def into_a_chunk(y):
    y.chunk(2, 1)[1].sigmoid_()
    return y


@pytest.mark.parametrize("write", [through_a_view, under_a_view, after_dropout, into_a_chunk])
def test_a_write_that_shows_elsewhere_is_left_to_torch(write, hook, lowered):
    model = hook(Net(lambda self, x: write(self.linear(x))), verify=False)
    check(model, rand())
    assert lowered == [False]
    assert record(model).builds == 1
