"""Train the `demo` MAISI on warped phantoms: the autoencoder, then the ControlNet and UNet, then the decoder again.

Writes demo.pt, preview.png and training.json. To ship the result, copy demo.pt to monai_trt/maisi/networks.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock
from PIL import Image
from torch import nn
from torch.nn import functional as F
from training import train

from monai_trt.maisi import build_network
from monai_trt.maisi.definitions import instantiate, read_definition
from monai_trt.maisi.labels.phantom import BODY, HOUNSFIELD, draw_phantom
from monai_trt.maisi.networks.demo import load_demo_weights, save_demo_weights

logger = logging.getLogger(__name__)

DEFINITION = read_definition("demo")
CT = 1  # MAISI's class label for this modality
HU_LOW, HU_SPAN = -1000, 2000  # the networks' images span 0..1
LATENT_NOISE = 0.08  # of the latent's deviation; the decoder learns to forgive what so small a UNet leaves behind
ORGAN_WEIGHT = 4.0  # organs are a tenth of the voxels, and most of the interest
CHUNK = 16  # phantoms at a time outside training steps


class Demo:
    """The three networks, on batches and in fp32."""

    def __init__(self, device: torch.device, seed: int) -> None:
        build: Any = partial(build_network, "demo", device=device, seed=seed)
        self.controlnet = build("controlnet", use_checkpointing=False)
        self.diffusion_unet = build("diffusion_unet")
        self.autoencoder = build("autoencoder", norm_float16=False, num_splits=1, save_mem=False)
        self.scheduler = instantiate(DEFINITION, "noise_scheduler")
        self.scale_factor = 1.0

    def velocity(
        self,
        latent: torch.Tensor,
        times: torch.Tensor,
        labels: torch.Tensor,
        spacing: torch.Tensor,
        modality: torch.Tensor,
    ) -> torch.Tensor:
        bit_planes = torch.cat([(labels >> bit) & 1 for bit in range(8)], 1).float()
        shared = {"x": latent, "timesteps": times, "class_labels": modality}
        residuals, middle = self.controlnet(**shared, controlnet_cond=bit_planes)
        return self.diffusion_unet(
            **shared,
            spacing_tensor=spacing * 100,
            down_block_additional_residuals=residuals,
            mid_block_additional_residual=middle,
        )

    @torch.no_grad()
    def denoise(self, labels: torch.Tensor) -> torch.Tensor:
        """Latents for the decoder, as `generate` makes them by default."""
        count, device = len(labels), labels.device
        sides = [side // 4 for side in labels.shape[2:]]
        latent = torch.randn(count, DEFINITION["latent_channels"], *sides, device=device)
        spacing = torch.tensor([DEFINITION["spacing"]] * count, device=device)
        modality = torch.full((count,), CT, device=device)
        self.scheduler.set_timesteps(DEFINITION["num_inference_steps"], input_img_size_numel=torch.tensor(sides).prod())
        for now, then in pairwise([*self.scheduler.timesteps, 0]):
            times = torch.full((count,), float(now), device=device)
            latent = self.scheduler.step(self.velocity(latent, times, labels, spacing, modality), now, latent, then)[0]
        return latent / self.scale_factor

    @torch.no_grad()
    def sample(self, labels: torch.Tensor) -> torch.Tensor:
        """Images in HU."""
        return self.autoencoder.decode(self.denoise(labels)).float().clamp(0, 1) * HU_SPAN + HU_LOW


@torch.no_grad()
def make_trainable(demo: Demo) -> None:
    for module in demo.autoencoder.modules():
        if isinstance(module, nn.GroupNorm):  # MAISI's own gives the same result, in dozens of operations
            module.forward = partial(nn.GroupNorm.forward, module)  # type: ignore[method-assign]
    for module in demo.diffusion_unet.down_blocks.modules():
        if isinstance(module, DiffusionUNetResnetBlock):
            # The UNet adds the ControlNet's residuals in place, to inputs that backward() still needs.
            module.register_forward_pre_hook(lambda _, args: (args[0].clone(), *args[1:]))
    # Spacing arrives in hundreds, so that one step on this weight would swamp all the others.
    demo.diffusion_unet.spacing_layer[0].weight.mul_(0.1).requires_grad_(False)
    for network in (demo.controlnet, demo.diffusion_unet):
        network.class_embedding.weight.mul_(0.1)
        # The fastest waves of the time embedding are only noise to a network that trains so briefly.
        network.time_embed[0].weight.unflatten(1, (2, -1))[..., :4] = 0


def phantom_labels(size: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(draw_phantom([size] * 3, DEFINITION["spacing"]).voxels)[None, None].to(device)


def nominal_hounsfield(labels: torch.Tensor) -> torch.Tensor:
    return torch.tensor([HOUNSFIELD.get(label, 0.0) for label in range(256)], device=labels.device)[labels.long()]


def smooth_noise(channels: int, knots: int, like: torch.Tensor) -> torch.Tensor:
    """Gaussian noise at `knots` points a side, interpolated to the batch and the size of `like`."""
    coarse = torch.randn(len(like), channels, knots, knots, knots, device=like.device)
    return F.interpolate(coarse, like.shape[2:], mode="trilinear", align_corners=True)


def warp(volumes: torch.Tensor, strength: float, mode: str) -> torch.Tensor:
    """Each volume under its own random affine map and bend. `strength` is in half-widths of the volume."""
    device = volumes.device
    affine = torch.eye(3, 4, device=device) + strength * torch.randn(len(volumes), 3, 4, device=device)
    grid = F.affine_grid(affine, list(volumes.shape), align_corners=False)
    grid += strength * smooth_noise(3, 5, volumes).movedim(1, -1)
    return F.grid_sample(volumes, grid, mode, padding_mode="border", align_corners=False)


def draw_examples(count: int, size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Warped label maps, and their images with uneven tissue and partial volumes."""
    labels = warp(phantom_labels(size, device).float().repeat(count, 1, 1, 1, 1), 0.06, "nearest").byte()
    offsets = torch.randn(count, 256, device=device).gather(1, labels.flatten(1).long()).view_as(labels)
    texture = smooth_noise(1, max(2, size // 4), labels)
    sharp = nominal_hounsfield(labels) + (8 * offsets + 15 * texture) * (labels > 0)
    blurred = F.avg_pool3d(sharp, 3, stride=1, padding=1, count_include_pad=False)
    return labels, ((sharp + blurred) / 2 - HU_LOW) / HU_SPAN


def emphasis(labels: torch.Tensor) -> torch.Tensor:
    return torch.where((labels > 0) & (labels != BODY), ORGAN_WEIGHT, 1.0)


def with_noise(latent: torch.Tensor) -> torch.Tensor:
    return latent + LATENT_NOISE * latent.std() * torch.randn_like(latent)


def fit(demo: Demo, labels: torch.Tensor, images: torch.Tensor, seconds: float, batch: int) -> dict[str, Any]:
    """Train all three stages, and return their losses."""
    autoencoder, device = demo.autoencoder, labels.device
    image_batch = max(2, batch // 4)  # a step at the image's size costs several at the latent's

    def pick(count: int) -> torch.Tensor:
        return torch.randint(len(labels), (count,), device=device)

    def decoding_loss(latent: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        return ((autoencoder.decode(latent) - images[chosen]).abs() * emphasis(labels[chosen])).mean()

    def autoencoder_loss() -> torch.Tensor:
        chosen = pick(image_batch)
        return decoding_loss(with_noise(autoencoder.encode(images[chosen])[0]), chosen)

    def flow_loss() -> torch.Tensor:
        chosen = pick(batch)
        latent = with_noise(encoded[chosen]) * demo.scale_factor
        noise = torch.randn_like(latent)
        times = torch.rand(batch, device=device) * demo.scheduler.num_train_timesteps
        # Drawn at random, so that the toy gives its one kind of image whatever it is asked for.
        spacing = 8 * torch.rand(batch, 3, device=device)
        modality = torch.randint(demo.controlnet.num_class_embeds, (batch,), device=device)
        masks = labels[chosen]
        velocity = demo.velocity(demo.scheduler.add_noise(latent, noise, times), times, masks, spacing, modality)
        return ((velocity - (latent - noise)).square() * F.avg_pool3d(emphasis(masks), 4)).mean()

    def decoder_loss() -> torch.Tensor:
        chosen = pick(image_batch)
        return decoding_loss(sampled[chosen], chosen)

    losses = {"autoencoder": train("autoencoder", autoencoder.parameters(), autoencoder_loss, 0.35 * seconds, 4e-3)}

    with torch.no_grad():
        encoded = torch.cat([autoencoder.encode(chunk)[0] for chunk in images.split(CHUNK)])
    demo.scale_factor = 1 / encoded.std().item()
    flow_weights = [*demo.controlnet.parameters(), *demo.diffusion_unet.parameters()]
    losses["flow"] = train("flow", flow_weights, flow_loss, 0.45 * seconds, 4e-3)

    # Sampled latents differ from encoded ones in ways that the decoder can learn to undo.
    sampled = torch.cat([demo.denoise(chunk) for chunk in labels.split(CHUNK)])
    losses["decoder"] = train("decoder", autoencoder.decoder.parameters(), decoder_loss, 0.2 * seconds, 2e-3)
    return losses


def organ_errors(image: torch.Tensor, labels: torch.Tensor) -> dict[int, int]:
    """For each label, its median HU less the nominal value."""
    error = image - nominal_hounsfield(labels)
    return {label: round(error[labels == label].median().item()) for label in labels.unique().tolist()}


def draw_preview(volumes: Sequence[torch.Tensor]) -> Image.Image:
    """One row of three middle slices for each volume of HU."""
    rows = [
        np.hstack([volume[0, 0].select(axis, volume.shape[-1] // 2).T.flip(0, 1).cpu().numpy() for axis in (2, 1, 0)])
        for volume in volumes
    ]
    grey = np.interp(np.vstack(rows), (HU_LOW, HU_LOW + HU_SPAN), (0, 255)).astype(np.uint8)
    return Image.fromarray(grey).resize((960, 320 * len(rows)), Image.Resampling.NEAREST)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--seconds", type=float, default=135, help="the time spent in training steps")
    parser.add_argument("--size", type=int, default=DEFINITION["output_size"][0], help="a phantom's side, in voxels")
    parser.add_argument("--chunks", type=int, default=24, help=f"the number of phantoms, in units of {CHUNK}")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    args.output.mkdir(parents=True, exist_ok=True)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(args.seed)
    demo = Demo(device, args.seed)
    make_trainable(demo)
    chunks = [draw_examples(CHUNK, args.size, device) for _ in range(args.chunks)]
    labels, images = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    losses = fit(demo, labels, images, args.seconds, args.batch)
    save_demo_weights(demo, demo.scale_factor, args.output / "demo.pt")

    # Judged as shipped: new networks, the rounded weights, and the phantom that `generate` draws.
    shipped = Demo(device, args.seed)
    shipped.scale_factor = load_demo_weights(shipped, args.output / "demo.pt")
    phantom = phantom_labels(args.size, device)
    sample = shipped.sample(phantom)
    nominal = nominal_hounsfield(phantom)
    draw_preview([sample, nominal]).save(args.output / "preview.png")
    quality = {
        "mean_absolute_error_hu": round((sample - nominal).abs().mean().item(), 1),
        "median_error_hu_by_label": organ_errors(sample, phantom),
    }
    logger.info("%s", quality)
    (args.output / "training.json").write_text(json.dumps({**quality, "losses": losses}, indent=2))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.backends.cudnn.benchmark = True
    main()
