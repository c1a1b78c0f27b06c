import pickle

import pytest
import torch

from monai_trt.maisi import build_network
from monai_trt.maisi.definitions import read_definition
from monai_trt.maisi.errors import MaisiError, SizeError
from monai_trt.maisi.job.sizes import check_size


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((250, 256, 100), "--size 256 256 96"),
        ((32, 32, 32), "--size 32 64 32"),
        ((0, -64, 32), "--size 32 64 32"),
        ((1024, 1024, 1024), "512 x 512 x 768 at most"),
    ],
)
def test_a_size_that_rflow_cannot_take_is_refused_with_advice(size, message):
    with pytest.raises(MaisiError, match=message):
        check_size(read_definition("rflow"), size)


@pytest.mark.parametrize("length", range(8, 72, 8))
def test_a_size_is_accepted_where_split_convolutions_equal_whole_ones(length):
    demo = read_definition("demo")
    demo["autoencoder_def"]["num_splits"] = 4
    latent = torch.randn(1, 4, 2, length // 4, 2)
    split, whole = (build_network("demo", "autoencoder", num_splits=n).decoder for n in (4, 1))
    try:
        exact = torch.allclose(split(latent), whole(latent), atol=1e-4)
    except (RuntimeError, ZeroDivisionError):
        exact = False
    try:
        check_size(demo, (8, length, 8))
    except MaisiError:
        assert not exact
    else:
        assert exact


def test_a_refusal_carries_the_nearest_size_even_to_another_process():
    with pytest.raises(SizeError) as refusal:
        check_size(read_definition("rflow"), (250, 256, 100))
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.nearest, str(error)) == ([256, 256, 96], str(refusal.value))
