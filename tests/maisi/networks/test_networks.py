import pytest
import torch

from monai_trt.maisi import build_network
from monai_trt.maisi.definitions import instantiate, read_definition


def flat(network):
    return torch.nn.utils.parameters_to_vector(network.parameters())


@pytest.mark.parametrize("name", ["controlnet", "diffusion_unet", "autoencoder"])
def test_weights_depend_on_the_seed_alone(name):
    first = build_network("demo", name)
    torch.rand(1)
    state = torch.get_rng_state()
    assert torch.equal(flat(first), flat(build_network("demo", name)))
    assert not torch.equal(flat(first), flat(build_network("demo", name, seed=1)))
    assert torch.equal(torch.get_rng_state(), state)
    assert not first.training
    assert all(weight.any() for weight in first.parameters() if weight.ndim > 1)


def test_overrides_reach_the_constructor():
    assert build_network("demo", "autoencoder").decoder.blocks[0].num_splits == 2
    assert build_network("demo", "autoencoder", num_splits=1).decoder.blocks[0].num_splits == 1


@pytest.mark.parametrize(
    ("model", "name", "choice"), [("big", "controlnet", "rflow"), ("demo", "unet", "diffusion_unet")]
)
def test_an_unknown_name_lists_the_choices(model, name, choice):
    with pytest.raises(ValueError, match=f"choose from .*{choice}"):
        build_network(model, name)


@pytest.mark.parametrize(
    ("model", "name", "parameters"),
    [
        ("rflow", "controlnet", 72_037_072),
        ("rflow", "diffusion_unet", 180_500_868),
        ("rflow", "autoencoder", 20_944_897),
        ("rflow", "mask_generation_diffusion", 197_163_012),
        ("rflow", "mask_generation_autoencoder", 5_256_509),
        ("ddpm", "controlnet", 68_644_944),
        ("ddpm", "diffusion_unet", 169_370_884),
    ],
)
def test_a_network_is_as_large_as_the_published_one(model, name, parameters):
    with torch.device("meta"):
        network = instantiate(read_definition(model), f"{name}_def", use_flash_attention=False)
    assert sum(weight.numel() for weight in network.parameters()) == parameters
