"""A shortcut to a fake result gives what torch's own way gives."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from monai_trt.export.shortcuts import shortcuts
from monai_trt.torch_internals import FakeTensorMode, python_dispatcher, storage_id, tree_leaves
from tests.helpers import check, rand, record

CALLS = {
    "batch norm": lambda x, w: torch.native_batch_norm(x, w, w, w, w, False, 0.1, 1e-5),
    "batch statistics": lambda x, w: torch.native_batch_norm(x, w, None, None, None, True, 0.1, 1e-5),
    "instance norm": lambda x, w: F.instance_norm(x, weight=w),
    "group norm": lambda x, w: torch.native_group_norm(x.contiguous(), w, w, 3, 8, 35, 2, 1e-5),
    "convolution": lambda x, w: F.conv2d(x, w.new_empty(4, 8, 3, 1), w[:4], stride=2),
    "nearest": lambda x, w: F.interpolate(x, scale_factor=2),
    "linear": lambda x, w: F.interpolate(x, (4, 9), mode="bilinear", align_corners=True),
    "elementwise": lambda x, w: (x + x.double(), x > 0, x.long() * 2, x.long() * 2.0, x * w[:, None, None]),
    "in place": lambda x, w: F.leaky_relu_(x.clone()),
    "views": lambda x, w: (x[1, 2:5], x.permute(3, 0, 1, 2).unsqueeze(1), x[:1].expand(4, -1, -1, -1), x.flatten(2)),
}


def results_of(call, way, dtype, memory_format, dispatcher):
    with FakeTensorMode(), way(), dispatcher():
        x = torch.empty(3, 8, 5, 7, dtype=dtype, memory_format=memory_format, requires_grad=True)
        results = tree_leaves([call(x, torch.empty(8, dtype=dtype)) for _ in range(2)])
    storages = [storage_id(each) for each in (x, *results)]
    return [
        (each.shape, each.stride(), each.storage_offset(), each.dtype, each.requires_grad, storages.index(storage))
        for each, storage in zip(results, storages[1:], strict=True)
    ]


@pytest.mark.parametrize("name", CALLS)
def test_results_are_as_torchs_own(name):
    for dtype in torch.float32, torch.bfloat16:
        for memory_format in torch.contiguous_format, torch.channels_last:
            for dispatcher in nullcontext, python_dispatcher:
                settings = dtype, memory_format, dispatcher
                assert results_of(CALLS[name], shortcuts, *settings) == results_of(CALLS[name], nullcontext, *settings)


def test_operands_that_do_not_fit_still_raise():
    with FakeTensorMode(), shortcuts():
        x = torch.empty(1, 8, 5, 7)
        for call in (
            lambda: F.conv2d(x, torch.empty(4, 7, 3, 3)),
            lambda: F.conv2d(x, torch.empty(4, 8, 9, 9)),
            lambda: x + torch.empty(1, 8, 5, 6),
            lambda: x.view(3, -1),
        ):
            with pytest.raises((RuntimeError, ValueError)):
                call()


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_range_holds_down_to_one_voxel(mode, hook):
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.GroupNorm(1, 4), nn.Upsample(scale_factor=2, mode=mode), nn.Conv2d(4, 2, 1)
    model = hook(nn.Sequential(*layers), input_profiles=[{"input": [[1, 2, 2, 2], [1, 2, 8, 8], [1, 2, 9, 9]]}])
    for sizes in (8, 8), (2, 6), (9, 2), (3, 5):
        check(model, rand(1, 2, *sizes))
    assert record(model).builds == 1


@pytest.mark.parametrize("pooling", [nn.AvgPool2d(2), nn.MaxPool2d(3, 2, 1)])
def test_a_pooled_range_holds_for_odd_and_even_sizes(pooling, hook):
    profile = {"input": [[1, 2, 4, 4], [1, 2, 8, 8], [1, 2, 12, 12]]}
    model = hook(nn.Sequential(nn.Conv2d(2, 2, 1), pooling), input_profiles=[profile])
    for sizes in (8, 8), (7, 10), (12, 5), (9, 11):
        check(model, rand(1, 2, *sizes))
    assert record(model).builds == 1
