"""The edits for TensorRT keep a graph's values."""

import pytest
import torch
from torch import nn

from tests.graph.rewrites.cases import run
from tests.graphs import export
from tests.helpers import assert_same, check, rand

pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt.workarounds import for_tensorrt


class Twins(nn.Module):
    def forward(self, input):
        counted, uncounted = (nn.functional.avg_pool2d(input, 4, 5, 1, count_include_pad=n) for n in (True, False))
        return counted + 2 * uncounted


def one_group():
    norm = nn.GroupNorm(1, 4, eps=0.1)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    return nn.Sequential(nn.Conv2d(2, 4, 3), norm)


@pytest.mark.parametrize(("make", "added"), [(Twins, "Div"), (one_group, "ReduceMean")])
def test_an_edit_keeps_the_values(make, added, hook):
    model, x = make(), rand(3, 2, 8, 9)
    graph = for_tensorrt(export(model, {"input": x}, "fp32")[0].model)
    assert added in [node.op_type for node in graph.graph]
    (result,) = run(graph, {"input": x.numpy(force=True)}).values()
    assert_same(torch.tensor(result), model.cpu()(x.cpu()).detach(), 1e-5)
    check(hook(model, verify=False), x)
