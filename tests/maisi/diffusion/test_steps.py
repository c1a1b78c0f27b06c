from types import SimpleNamespace

import pytest
import torch
from monai.inferers import DiffusionInferer

from monai_trt.maisi.definitions import instantiate, read_definition
from monai_trt.maisi.diffusion.conditioning import Condition, Predictor, without_tumours
from monai_trt.maisi.diffusion.steps import Noise, denoise
from tests.maisi.tiny import torso

CPU = torch.device("cpu")


def scheduler(model):
    return instantiate(read_definition(model), "noise_scheduler")


def test_the_condition_is_bit_planes_lowest_first_and_geometry_times_100():
    condition = Condition.of(torch.full((1, 1, 1), 200, dtype=torch.uint8), (1.5, 1.0, 2.0), 9, (1, 3), CPU)
    assert condition.mask.shape == (1, 8, 1, 1, 1)
    assert condition.mask.flatten().tolist() == [0, 0, 0, 1, 0, 0, 1, 1]
    assert condition.class_labels.tolist() == [9]
    assert {name: row.tolist() for name, row in condition.geometry.items()} == {
        "spacing_tensor": [[150, 100, 200]],
        "top_region_index_tensor": [[0, 100, 0, 0]],
        "bottom_region_index_tensor": [[0, 0, 0, 100]],
    }


def test_the_flow_runs_from_1000_to_0_on_a_schedule_shifted_by_size_in_one_dtype():
    calls = []

    def predict(latent, timesteps):
        calls.append((timesteps.item(), latent.dtype, timesteps.dtype))
        return torch.full(latent.shape, 3.0)  # in fp32, which would promote the latent

    latent = denoise(predict, scheduler("rflow"), torch.zeros(1, 1, 64, 64, 64).half(), 4, torch.Generator())

    # A 64³ latent has twice the side of the scheduler's base, so t becomes 2t / (1 + t).
    assert [call[0] for call in calls] == pytest.approx([2000 * t / (1 + t) for t in (1, 0.75, 0.5, 0.25)], abs=0.25)
    assert {call[1:] for call in calls} == {(torch.float16, torch.float32)}
    assert (latent - 3).abs().max() < 0.01


def test_ddpm_gives_what_monais_inferer_gives_for_the_seed_and_leaves_the_global_generator_alone():
    def predict(latent, timesteps, context=None):
        return latent.sin() * timesteps / 1000

    ddpm, noise, state = scheduler("ddpm"), Noise(3, CPU), torch.get_rng_state()
    latent = denoise(predict, ddpm, noise.latent((4, 2, 2, 2)), 5, noise.generator)
    assert torch.equal(state, torch.get_rng_state())

    torch.manual_seed(3)
    expected = DiffusionInferer(ddpm).sample(torch.randn(1, 4, 2, 2, 2), predict, verbose=False)
    torch.testing.assert_close(latent, expected)


def test_guidance_steers_away_from_no_modality_and_no_tumour():
    def controlnet(controlnet_cond, **_):
        return [controlnet_cond.sum()], 0

    def unet(class_labels, down_block_additional_residuals, **_):
        return 100 * class_labels + down_block_additional_residuals[0]

    networks = SimpleNamespace(controlnet=controlnet, second_controlnet=lambda: controlnet, diffusion_unet=unet)
    tumour = torch.full((1, 1, 1), 26, dtype=torch.uint8)  # three bits, where the liver has one
    condition = Condition.of(tumour, (1.0, 1.0, 1.0), 2, None, CPU)
    assert Predictor(networks, condition)(None, None) == 203
    assert Predictor(networks, condition, condition.neutral(tumour), 3.0)(None, None) == 1 + 3 * (203 - 1)


def test_a_tumour_becomes_the_organ_around_it():
    healthy = torch.from_numpy(torso())
    healthy[healthy == 26] = 1
    healthy[10:14, 2:14, 8:] = 28  # larger than the lobe that holds the tumour
    sick = healthy.clone()
    sick[6:9, 6:9, 3:5], sick[6:8, 6:8, 10:12] = 26, 23
    healthy[10:14, 2:14, -1] = sick[10:14, 2:14, -1] = 200
    assert torch.equal(without_tumours(sick), healthy)


def test_multistep_is_of_second_order_on_a_flow_with_a_known_end():
    def error(solver, steps):
        def predict(latent, timesteps):  # dx/ds = 2sx in s = 1 - t/1000, so x ends at e times its start
            return 2 * (1 - timesteps / 1000) * latent

        latent = denoise(predict, scheduler("rflow"), torch.ones(1, 1, 64, 64, 64), steps, torch.Generator(), solver)
        return abs(latent.mean().item() - torch.e)

    assert 3.3 < error("multistep", 20) / error("multistep", 40) < 4.5
    assert error("multistep", 10) < error("euler", 30)
    assert error("multistep", 1000) < 1e-4  # where some timesteps are equal


@pytest.mark.parametrize(
    "shapes", [[(4, 3, 5), (4, 3, 5)], [(4, 2, 5), (4, 3, 5)]], ids=["as foreseen", "another shape"]
)
def test_noise_that_is_drawn_ahead_is_that_of_its_seed(monkeypatch, shapes):
    def on_a_gpu(self, *args, start=Noise.__init__):
        start(self, *args)
        self.generator = torch.Generator()

    monkeypatch.setattr(Noise, "__init__", on_a_gpu)
    (earlier := Noise(3, CPU)).latent((4, 3, 5))
    ahead, generator = earlier.following(9), torch.Generator().manual_seed(9)
    assert ahead._ahead is not None
    for shape in shapes:
        assert torch.equal(ahead.latent(shape), torch.randn(1, *shape, generator=generator))
