"""A whole run: from settings to volumes on disk."""

import logging
from pathlib import Path

import numpy as np
import torch

from monai_trt import status, trt_compile
from monai_trt.maisi.decoding import decode, to_hounsfield
from monai_trt.maisi.definitions import instantiate
from monai_trt.maisi.job import Job, Settings, plan_job
from monai_trt.maisi.networks import Networks
from monai_trt.maisi.preview import draw_preview
from monai_trt.maisi.report import Report, device_name
from monai_trt.maisi.sampling import Condition, denoise, draw_noise
from monai_trt.maisi.sizes import format_size
from monai_trt.maisi.writing import make_folder, write_json, write_picture, write_volume

logger = logging.getLogger(__name__)


def generate(settings: Settings) -> None:
    job = plan_job(settings)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    report = Report(job, device)

    with report.timed("load"):
        networks = Networks(job.definition, device, settings.weights)
    make_folder(settings.output)
    if not settings.eager:
        _hook(networks, settings.cache / settings.model)

    size, spacing = format_size(job.labels.size), format_size(job.labels.spacing)
    logger.info("MAISI %s on %s: %s voxels of %s mm", settings.model, device_name(device), size, spacing)
    if settings.weights is None:
        logger.warning("The weights are random, so the image shows no anatomy. --weights DIR reads trained ones")

    with torch.no_grad(), torch.autocast("cuda", torch.float16, enabled=device.type == "cuda"):
        sampler = _Sampler(job, networks, device)
        logger.info("Warming up" if settings.eager else "Preparing engines: later runs load them from the cache")
        with report.timed("prepare"):
            sampler.warm_up()
        for seed in job.seeds:
            _sample(sampler, seed, report)
            # After every sample, so that an interrupted run still describes its files.
            write_json(settings.output / "report.json", report.content(networks))

    for record in status(networks):
        calls = f"{record.engine_calls} calls in an engine, {record.fallback_calls} in PyTorch"
        logger.info(
            "%s: %s", record.name, f"{calls} ({record.backend}, {record.precision})" if record.backend else calls
        )
    logger.info("Done: see %s", settings.output / "report.json")


def _hook(networks: Networks, folder: Path) -> None:
    make_folder(folder)
    trt_compile(networks.controlnet, str(folder / "controlnet"), {"hoist": ["controlnet_cond"]})
    trt_compile(networks.diffusion_unet, str(folder / "diffusion_unet"))
    # Decoding never calls the autoencoder's own forward().
    trt_compile(networks.autoencoder, str(folder / "autoencoder"), submodule="decoder")


class _Sampler:
    """The stages of one sample, bound to a job."""

    def __init__(self, job: Job, networks: Networks, device: torch.device) -> None:
        self.job, self.networks, self.device = job, networks, device
        self.dtype = torch.float16 if device.type == "cuda" else torch.float32
        self.scheduler = instantiate(job.definition, "noise_scheduler")
        self.condition = Condition.of(job.labels, device, self.dtype)

    def warm_up(self) -> None:
        """One step and one tile: the engines are built and verified on real inputs, outside the samples' times."""
        x, y, z = self.job.tiling.tile
        latent = self.denoise(self.job.seeds[0], steps=1, progress=False)
        decode(self.networks, latent[..., :x, :y, :z], self.job.tiling)

    def denoise(self, seed: int, steps: int, progress: bool = True) -> torch.Tensor:
        noise = draw_noise(self.job.latent_shape, seed).to(self.device, self.dtype)
        return denoise(self.networks, self.scheduler, noise, self.condition, steps, progress)


def _sample(sampler: _Sampler, seed: int, report: Report) -> None:
    job = sampler.job
    seconds: dict[str, float] = {}
    with report.timed("denoise", seconds):
        latent = sampler.denoise(seed, job.steps)
    with report.timed("decode", seconds):
        image = to_hounsfield(decode(sampler.networks, latent, job.tiling, progress=True))
    with report.timed("write", seconds):
        files = _write_sample(job, seed, image)
    report.samples.append({"seed": seed, **files, "seconds": seconds})
    times = ", ".join(f"{stage} {value:.2f} s" for stage, value in seconds.items())
    logger.info("Wrote %s (%s)", job.settings.output / files["image"], times)


def _write_sample(job: Job, seed: int, image: np.ndarray) -> dict[str, str]:
    folder, labels = job.settings.output, job.labels
    files = {"image": f"image_{seed}.nii.gz", "label": f"label_{seed}.nii.gz", "preview": f"preview_{seed}.png"}
    caption = f"Synthetic CT from MAISI {job.settings.model}, seed {seed}"
    if job.settings.weights is None:
        caption += ": RANDOM WEIGHTS, not anatomy"
    write_volume(folder / files["label"], labels.voxels, labels.affine)
    write_picture(folder / files["preview"], draw_preview(image, labels, caption), caption)
    # Last, so that an image always has its label beside it.
    write_volume(folder / files["image"], image, labels.affine)
    return files
