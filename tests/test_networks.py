import pytest
import torch

from monai_trt.maisi import build_network
from tests.helpers import DEVICE, check, needs_gpu, rand, record
from tests.networks import NETWORKS, controlnet, controlnet_inputs


@pytest.mark.parametrize("name", NETWORKS)
def test_in_fp32(hook, name):
    network, inputs = NETWORKS[name]()
    check(hook(network), **inputs)


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 5e-3), ("fp16", 2e-2), ("bf16", 5e-2)])
@pytest.mark.parametrize("name", NETWORKS)
def test_in_reduced_precision(hook, name, precision, tolerance):
    network, inputs = NETWORKS[name]()
    with torch.autocast("cuda", enabled=precision == "fp16"):
        check(hook(network, precision=precision), **inputs, _tolerance=tolerance)
    # TensorRT-RTX truncates to TF32 in narrow convolutions, which the ControlNet's embedding adds up past 5e-3.
    assert record(network).precision == precision or (name, precision) == ("MAISI ControlNet", "tf32")


def test_a_controlnet_with_a_condition_four_times_its_latent(hook):
    corners = [(1, 4), (1, 8), (2, 12)]
    profile = {name: [controlnet_inputs(*corner)[name].shape for corner in corners] for name in controlnet_inputs()}
    network = hook(controlnet()[0], input_profiles=[profile])
    for batch, size, scale in [(1, 8, 1.0), (2, 12, 0.5), (1, 6, 2.0)]:
        check(network, **controlnet_inputs(batch, size), conditioning_scale=scale)
    assert record(network).builds == 1


def test_maisis_decoder_keeps_its_result_where_its_splits_lose_voxels(hook):
    decoder = build_network("demo", "autoencoder", DEVICE, norm_float16=False, num_splits=4).decoder
    assert check(hook(decoder), rand(1, 4, 4, 15, 4)).shape[3] < 60
