"""From noise to a latent image: the ControlNet and the UNet under rectified flow."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from monai.networks.schedulers import RFlowScheduler
from tqdm import tqdm

from monai_trt.maisi.labels import LabelMap
from monai_trt.maisi.networks import Networks

_CT = 1  # MAISI's class label for this modality


@dataclass(frozen=True)
class Condition:
    """What the networks are told about the image, the same at every step."""

    mask: torch.Tensor
    spacing: torch.Tensor
    modality: torch.Tensor

    @classmethod
    def of(cls, labels: LabelMap, device: torch.device, dtype: torch.dtype) -> Self:
        voxels = torch.from_numpy(labels.voxels).to(device)
        bit_planes = torch.stack([(voxels >> bit) & 1 for bit in range(8)])
        return cls(
            mask=bit_planes[None].to(dtype),
            spacing=torch.tensor([labels.spacing], dtype=dtype, device=device) * 100,
            modality=torch.tensor([_CT], device=device),
        )


def draw_noise(shape: Sequence[int], seed: int) -> torch.Tensor:
    """Drawn on the CPU from its own generator, so that it depends on nothing but the seed."""
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(seed))


def denoise(
    networks: Networks,
    scheduler: RFlowScheduler,
    noise: torch.Tensor,
    condition: Condition,
    steps: int,
    progress: bool = False,
) -> torch.Tensor:
    # The scheduler rounds its timesteps to fp16. Given tensors, as by NVIDIA's scripts, it rounds as it does for them.
    voxels: Any = torch.tensor(noise.shape[2:].numel())
    scheduler.set_timesteps(steps, input_img_size_numel=voxels)
    times: list[Any] = [*scheduler.timesteps, 0]

    latent = noise
    for now, then in tqdm(pairwise(times), desc="denoising", total=steps, disable=not progress):
        shared = {
            "x": latent,
            "timesteps": torch.full((1,), float(now), device=latent.device),
            "class_labels": condition.modality,
        }
        residuals, middle = networks.controlnet(**shared, controlnet_cond=condition.mask)
        velocity = networks.diffusion_unet(
            **shared,
            spacing_tensor=condition.spacing,
            down_block_additional_residuals=residuals,
            mid_block_additional_residual=middle,
        )
        # A latent whose dtype drifted would ask for a second engine.
        latent = scheduler.step(velocity, now, latent, then)[0].to(noise.dtype)
    return latent
