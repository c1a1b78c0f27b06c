"""The checks that read all of a tensor: its checksum, and its extremes."""

import math
import random

import pytest
import torch

from monai_trt.guards import checksums, reductions
from monai_trt.guards.checksums import Checksums, hash_of
from monai_trt.guards.extremes import Images, queue_extremes
from monai_trt.guards.scales import measure
from monai_trt.guards.weights import Weights
from monai_trt.kernels import gpu
from tests.helpers import DEVICE, needs_gpu

DTYPES = [torch.bool, torch.int8, torch.float16, torch.float32, torch.float64, torch.int64, torch.complex128]


def pieces(rng):
    """Of any length and alignment."""
    sizes = [0, *(rng.choice([1, 3, 16, 4095, 2**17, 2**17 + 1, 300_001]) for _ in range(6))]
    starts = [rng.choice([0, 0, 1, 4]) for _ in sizes]
    return [
        torch.randint(0, 256, [start + size], dtype=torch.uint8, device=DEVICE)[start:]
        for start, size in zip(starts, sizes, strict=True)
    ]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("queue_for", [lambda tensors: Checksums(tensors).queue, checksums.torch_queue])
def test_one_bit_changes_its_own_tensors_checksum_and_no_other(queue_for, seed, monkeypatch):
    monkeypatch.setattr(checksums, "_BATCH", 2**16)
    rng = random.Random(seed)
    queue = queue_for(tensors := pieces(rng))
    before = queue()()
    copies = [each.clone() for each in tensors]
    assert before == [queue_for([each])()()[0] for each in copies]
    changed = tensors[index := rng.randrange(1, len(tensors))]
    changed[rng.choice([0, -1, rng.randrange(len(changed))])] ^= 1 << rng.randrange(8)
    assert [old != new for old, new in zip(before, queue()(), strict=True)] == [i == index for i in range(7)]


@pytest.mark.parametrize("seed", range(8))
def test_any_one_value_of_any_view_is_noticed(seed):
    rng, tensors = random.Random(seed), []
    for _ in range(6):
        tensor = torch.zeros([rng.randint(2, 20) for _ in range(4)], dtype=rng.choice(DTYPES), device=DEVICE)
        tensors.append(rng.choice([tensor, tensor.transpose(0, 2), tensor[1:, ::2], tensor[0, 0, 0, 0]]))
    queue = Checksums(tensors).queue
    before = queue()()
    for tensor in tensors:
        tensor.data[place := tuple(rng.randrange(size) for size in tensor.shape)] = 1
        assert queue()() != before
        tensor.data[place] = 0
        assert queue()() == before


def test_the_layout_in_memory_does_not_count_and_the_order_of_values_does():
    weight = torch.randn(8, 8, 4, 4, device=DEVICE)
    assert hash_of(weight) == hash_of(weight.contiguous(memory_format=torch.channels_last)) != hash_of(weight.flip(0))


@pytest.mark.parametrize("view", [torch.t, torch.flatten, lambda x: x[:2], lambda x: x.view(torch.bfloat16)])
def test_another_view_of_the_same_bytes_is_noticed_and_another_mode_is_no_change(view):
    weights = Weights([weight := torch.ones(4, 4, dtype=torch.float16, device=DEVICE)])
    for mode in torch.no_grad(), torch.inference_mode(), torch.autocast(DEVICE.type), torch.no_grad():
        with mode:
            assert weights.is_current() and weights.is_current()
    weight.data = view(weight.data)
    assert not weights.is_current() and not weights.is_current() and weights.reread() is None


def test_freed_memory_is_not_read():
    sums = Checksums(tensors := [torch.zeros(2**24, device=DEVICE)])
    assert sums.queue()()
    tensors.clear()
    torch.cuda.empty_cache()
    assert sums.queue()() is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(2, 16, 9, 16, 24), (2, 3, 64, 72), (3, 5, 7), (8,)])
def test_the_scales_come_from_every_value(dtype, shape):
    x, rng = torch.randn(shape).to(dtype), random.Random(0)
    for value in (0, 512, -1024, math.inf, -math.inf, math.nan, -math.nan):
        changed = x.clone()
        changed.view(-1)[rng.randrange(x.numel())] = value
        scales = measure({"x": changed.to(DEVICE)})
        assert scales == measure({"x": changed.double()})
        assert scales["x.peak"] == changed.nan_to_num(0, 0, 0).abs().max()
        assert ("x.nan" in scales, "x.infinity" in scales) == (math.isnan(value), math.isinf(value))


@pytest.mark.parametrize("seed", range(3))
def test_many_tensors_of_any_layout_get_their_own_extremes(seed):
    rng, tensors = random.Random(seed), []
    for _ in range(70):
        shape, start = [rng.randint(1, most) for most in (3, 4, 9, rng.choice([2, 4000]))], rng.randrange(9)
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.int16])
        x = (99 * torch.randn(start + math.prod(shape), device=DEVICE)).to(dtype)[start:].view(shape)
        x.view(-1)[rng.choice([0, -1])] = rng.choice([-999, 999])
        layouts = x, x[:, :2], x[..., ::2], x.contiguous(memory_format=torch.channels_last)
        tensors.append(Images(rng.choice(layouts), rng.randrange(3)))
    rows = [images.tensor.reshape(images.number, -1) for images in tensors]
    assert queue_extremes(tensors)() == [torch.stack(each.aminmax(dim=1), 1).tolist() for each in rows]


@needs_gpu
@pytest.mark.parametrize("seed", range(8))
def test_the_kernel_gives_the_checksums_that_a_cpu_computes(seed):
    tensors = pieces(random.Random(seed))
    on_cpu = [each.cpu() for each in tensors]
    assert reductions.launcher(DEVICE) and Checksums(tensors).queue()() == checksums.torch_queue(on_cpu)()()


@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_the_kernels_compile(monkeypatch, architecture):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(gpu, "architecture", lambda: architecture)
    assert all(name in reductions.compiled() for name in (b"checksums", b"extremes"))
