"""The edits for TensorRT keep a graph's values."""

import pytest
import torch
from torch import nn

from monai_trt import release
from tests.graph.rewrites.cases import run
from tests.graphs import export
from tests.helpers import assert_same, check, rand, record

pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX")

from monai_trt.backends.tensorrt.workarounds import for_tensorrt, with_safe_optima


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


def strided():
    return nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(4, 2, 1))


def range_around(size):
    return [{"input": [(1, 2, 2, 2), (1, 2, size, size), (3, 2, 9, 9)]}]


@pytest.mark.parametrize(("asked", "optimum"), [(2, 9), (3, 3)])
def test_no_image_has_a_single_voxel_at_the_optimum(asked, optimum):
    graph, _ = export(strided(), {"input": rand(1, 2, 8, 8)}, "fp32", input_profiles=range_around(asked))
    (profile,) = with_safe_optima(graph.model.graph, graph.conditions.profiles)
    assert list(profile["input"]) == range_around(optimum)[0]["input"]


@pytest.mark.parametrize(("optimum", "precision"), [(8, "fp16"), (2, "tf32")])
def test_a_first_call_with_a_single_voxel_spoils_no_later_one(hook, optimum, precision):
    model = hook(strided(), precision=precision, kernels="none", input_profiles=range_around(optimum))
    for sizes in (8, 2), (2, 8, 9):
        for size in sizes:
            check(model, rand(1, 2, size, size), _tolerance=5e-3)
        release(model)
    assert (record(model).builds, record(model).loads) == (1, 1)
