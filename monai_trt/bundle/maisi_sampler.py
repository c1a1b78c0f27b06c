"""MAISI's pipeline for configs/inference.json, where the config makes the networks and an overlay hooks them."""

import os
from pathlib import Path
from typing import Any

import torch

from monai_trt.maisi.decoding import decode, to_hounsfield
from monai_trt.maisi.definitions import instantiate
from monai_trt.maisi.job import Settings, plan_job
from monai_trt.maisi.networks import Networks
from monai_trt.maisi.sampling import Condition, denoise, draw_noise
from monai_trt.maisi.writing import make_folder, write_volume

OptionalPath = str | os.PathLike[str] | None


class MaisiSampler:
    """`settings` are the flags of `monai-trt generate`, and give the same volumes."""

    def __init__(
        self, output: str, device: torch.device, weights: OptionalPath, mask: OptionalPath, **settings: Any
    ) -> None:
        self._output, self._device = Path(output), torch.device(device)
        checkpoints, labels = (Path(path) if path else None for path in (weights, mask))
        self._job = plan_job(Settings(self._output, Path(), weights=checkpoints, mask=labels, **settings))
        self.networks = Networks(self._job.definition, self._device, checkpoints)

    @torch.no_grad()
    def run(self) -> None:
        job, device = self._job, self._device
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        scheduler = instantiate(job.definition, "noise_scheduler")
        condition = Condition.of(job.labels, device, dtype)
        make_folder(self._output)
        for seed in job.seeds:
            with torch.autocast("cuda", enabled=device.type == "cuda"):
                noise = draw_noise(job.latent_shape, seed).to(device, dtype)
                latent = denoise(self.networks, scheduler, noise, condition, job.steps, progress=True)
                image = to_hounsfield(decode(self.networks, latent, job.tiling))
            write_volume(self._output / f"label_{seed}.nii.gz", job.labels.voxels, job.labels.affine)
            write_volume(self._output / f"image_{seed}.nii.gz", image, job.labels.affine)
