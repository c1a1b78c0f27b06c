from types import SimpleNamespace

import pytest
import torch

from monai_trt.maisi import MaisiError, build_network
from monai_trt.maisi.diffusion.decoding import decode
from monai_trt.maisi.job.modality import Modality
from monai_trt.maisi.job.tiling import Tiling


@pytest.mark.parametrize(("tiling", "tiles"), [(Tiling((8, 8, 6), 0.5), 4), (Tiling((12, 10, 6), 0.0), 1)])
def test_tiles_of_one_shape_blend_into_the_whole_image(tiling, tiles):
    shapes = []

    def upsample(latent):
        shapes.append(latent.shape[2:])
        return torch.nn.functional.interpolate(latent[:, :1], scale_factor=4)

    latent = torch.randn(1, 4, 12, 10, 6)
    image = decode(SimpleNamespace(decode_stage_2_outputs=upsample), latent, tiling)
    assert shapes == [tiling.tile] * tiles
    torch.testing.assert_close(image, upsample(latent))


@torch.no_grad()
def test_random_weights_give_an_image_between_the_limits():
    decoded = decode(build_network("demo", "autoencoder"), torch.randn(1, 4, 8, 8, 8), Tiling((8, 8, 8), 0.0))
    image = Modality.named("ct").intensities(decoded)
    assert image.std() > 100
    assert (abs(image) == 1000).float().mean() < 0.01


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ct", [-1000, -1000, 500, 1000]), ("3", [-1000, -1000, 500, 1000]), ("MRI_T1", [0, 0, 750, 2000])],
)
def test_ct_is_clipped_on_both_sides_and_mr_only_below(name, expected):
    assert Modality.named(name).intensities(torch.tensor([-1, 0, 0.75, 2])).tolist() == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_clipping_does_not_hide_a_value_that_is_not_finite(value):
    with pytest.raises(MaisiError, match="not finite"):
        Modality.named("ct").intensities(torch.tensor([0.5, value]))
