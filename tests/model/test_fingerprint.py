import random

import pytest
import torch

from monai_trt.model.fingerprint import WHOLE, Fingerprint
from tests.helpers import DEVICE

DTYPES = [torch.bool, torch.int8, torch.float16, torch.float32, torch.float64, torch.int64, torch.complex128]


@pytest.mark.parametrize("seed", range(20))
def test_any_one_value_of_a_small_tensor_is_noticed(seed):
    rng = random.Random(seed)
    tensors = []
    for _ in range(6):
        tensor = torch.zeros([rng.randint(2, 11) for _ in range(4)], dtype=rng.choice(DTYPES), device=DEVICE)
        tensors.append(rng.choice([tensor, tensor.transpose(0, 2), tensor[1:, ::2], tensor[0, 0, 0, 0]]))
    fingerprint = Fingerprint(tensors)
    for tensor in tensors:
        assert tensor.numel() <= WHOLE and fingerprint.queue()()
        place = tuple(rng.randrange(size) for size in tensor.shape)
        tensor.data[place] = 1
        assert not fingerprint.queue()()
        tensor.data[place] = 0


@pytest.mark.parametrize("shape", [(320, 320, 3, 3, 3), (64, 32, 3, 3, 3), (3072, 768), (20000, 2)])
def test_any_one_channel_or_tap_of_a_large_tensor_is_noticed(shape):
    weight = torch.zeros(shape, device=DEVICE)
    fingerprint, rng = Fingerprint([weight]), random.Random(0)
    for axis, size in enumerate(shape):
        for index in rng.sample(range(size), min(size, 5)):
            weight.select(axis, index).fill_(1)
            assert not fingerprint.queue()()
            weight.select(axis, index).fill_(0)
    assert fingerprint.queue()()


def test_freed_memory_is_not_read():
    tensors = [torch.zeros(2**24, device=DEVICE), torch.eye(3, device=DEVICE).to_sparse(), torch.ones(2, device="meta")]
    fingerprint = Fingerprint(tensors)
    assert fingerprint.queue()()
    tensors.clear()
    torch.cuda.empty_cache()
    assert not fingerprint.queue()()
