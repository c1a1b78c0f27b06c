from types import SimpleNamespace

import numpy as np
import pytest
import torch

from monai_trt.maisi.definitions import instantiate
from monai_trt.maisi.labels import LabelMap
from monai_trt.maisi.phantom import draw_phantom
from monai_trt.maisi.sampling import Condition, denoise, draw_noise

CPU = torch.device("cpu")


def test_the_condition_is_bit_planes_lowest_first_and_spacing_times_100():
    labels = LabelMap(np.full((1, 1, 1), 200, np.uint8), np.diag([1.5, 1.0, 2.0, 1.0]))
    condition = Condition.of(labels, CPU, torch.float16)
    assert condition.mask.shape == (1, 8, 1, 1, 1)
    assert condition.mask.flatten().tolist() == [0, 0, 0, 1, 0, 0, 1, 1]
    assert condition.spacing.tolist() == [[150, 100, 200]]
    assert condition.modality.tolist() == [1]


def test_noise_depends_on_the_seed_alone():
    first = draw_noise((4, 2, 2, 2), 3)
    torch.rand(1)
    assert torch.equal(first, draw_noise((4, 2, 2, 2), 3))
    assert not torch.equal(first, draw_noise((4, 2, 2, 2), 4))


def test_the_flow_runs_from_1000_to_0_on_a_schedule_shifted_by_size_in_one_dtype(demo):
    calls = []

    def unet(x, timesteps, down_block_additional_residuals, mid_block_additional_residual, **_):
        calls.append((timesteps.item(), x.dtype, timesteps.dtype))
        return down_block_additional_residuals[0] + mid_block_additional_residual

    # A velocity of 3 in fp32, which would promote the latent.
    networks = SimpleNamespace(
        controlnet=lambda x, **_: ([torch.ones(x.shape)], torch.full(x.shape, 2.0)), diffusion_unet=unet
    )
    condition = Condition.of(draw_phantom((8, 8, 8), (1, 1, 1)), CPU, torch.float16)
    noise = torch.zeros(1, 1, 64, 64, 64, dtype=torch.float16)
    latent = denoise(networks, instantiate(demo, "noise_scheduler"), noise, condition, steps=4)

    # A 64³ latent has twice the side of the scheduler's base, so t becomes 2t / (1 + t).
    assert [call[0] for call in calls] == pytest.approx([2000 * t / (1 + t) for t in (1, 0.75, 0.5, 0.25)], abs=0.25)
    assert {call[1:] for call in calls} == {(torch.float16, torch.float32)}
    assert (latent - 3).abs().max() < 0.01


def test_with_random_weights_the_latent_still_follows_the_mask(demo, networks):
    phantom = draw_phantom((24, 24, 24), (6, 6, 6))
    noise, scheduler = draw_noise((4, 6, 6, 6), 0), instantiate(demo, "noise_scheduler")
    body, air = (
        denoise(networks, scheduler, noise, Condition.of(labels, CPU, torch.float32), steps=2)
        for labels in (phantom, LabelMap(phantom.voxels * 0, phantom.affine))
    )
    # Well past any tolerance, so an engine that ignored the mask would be caught.
    assert (body - air).norm() / body.norm() > 0.1
