from types import SimpleNamespace

import pytest
import torch

from monai_trt.maisi.decoding import decode, to_hounsfield
from monai_trt.maisi.errors import MaisiError
from monai_trt.maisi.sampling import draw_noise
from monai_trt.maisi.sizes import Tiling


@pytest.mark.parametrize(("tiling", "tiles"), [(Tiling((8, 8, 6), 0.5), 4), (Tiling((12, 10, 6), 0.0), 1)])
def test_tiles_of_one_shape_blend_into_the_whole_image(tiling, tiles):
    shapes = []

    def upsample(latent):
        shapes.append(latent.shape[2:])
        return torch.nn.functional.interpolate(latent[:, :1], scale_factor=4)

    networks = SimpleNamespace(autoencoder=SimpleNamespace(decode_stage_2_outputs=upsample), scale_factor=2.0)
    latent = draw_noise((4, 12, 10, 6), 0).half()
    image = decode(networks, latent, tiling)
    assert shapes == [tiling.tile] * tiles
    torch.testing.assert_close(image, upsample(latent.float() / 2))


def test_random_weights_give_an_image_between_the_limits(networks):
    image = to_hounsfield(decode(networks, draw_noise((4, 8, 8, 8), 0), Tiling((8, 8, 8), 0.0)))
    assert image.shape == (32, 32, 32)
    assert image.std() > 100
    assert (abs(image) == 1000).mean() < 0.01


def test_values_are_clipped_and_mapped_to_hounsfield_units():
    image = torch.tensor([-1, 0, 0.5, 0.75, 2]).view(1, 1, 1, 1, -1)
    assert to_hounsfield(image).ravel().tolist() == [-1000, -1000, 0, 500, 1000]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_clipping_does_not_hide_a_value_that_is_not_finite(value):
    with pytest.raises(MaisiError, match="not finite"):
        to_hounsfield(torch.tensor([0.5, value]).view(1, 1, 1, 1, -1))
