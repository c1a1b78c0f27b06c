"""From a seed to a volume in memory."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_trt.guards.unchanged import unchanged
from monai_trt.maisi.definitions import instantiate
from monai_trt.maisi.diffusion.conditioning import Condition, Predictor
from monai_trt.maisi.diffusion.decoding import decode
from monai_trt.maisi.diffusion.mask_generation import MaskGenerator
from monai_trt.maisi.diffusion.seamless import decode_seamlessly
from monai_trt.maisi.diffusion.steps import LAST_SEED, Noise, denoise, warn_of_skipped_steps
from monai_trt.maisi.errors import check_range
from monai_trt.maisi.job import anatomy_sizes, make_job
from monai_trt.maisi.job.memory import capped, denoising_gb, expandable_segments, free_gb, needed_gb, reserve_up_to_cap
from monai_trt.maisi.job.modality import stored_as
from monai_trt.maisi.job.sizes import latent_shape
from monai_trt.maisi.job.slabs import Slabs, choose_slabs
from monai_trt.maisi.job.tiling import Tiling, image_tiling, mask_tiling
from monai_trt.maisi.labels.anatomy import keep_anatomy, labels_in, missing_names, region_of
from monai_trt.maisi.labels.augmentation import augment
from monai_trt.maisi.labels.label_map import LabelMap, resample
from monai_trt.maisi.labels.quality import find_outliers
from monai_trt.maisi.masks import Masks, crop_warning, label_warnings
from monai_trt.maisi.networks import Networks, checkpoint_names
from monai_trt.maisi.networks.download import download
from monai_trt.maisi.values import integer
from monai_trt.process.side_by_side import import_tracers, side_by_side
from monai_trt.runs.distributed import own_device, world_size
from monai_trt.runs.timing import StageTimer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Volume:
    """One sample. The arrays' axes point right, anterior and superior."""

    image: np.ndarray
    label: np.ndarray | None
    affine: np.ndarray
    record: dict[str, Any]  # its entry in the report
    mask_digest: str | None = None  # of the mask's file, as it was read


@dataclass(frozen=True)
class _MaskContext:
    """What follows from one mask. It is kept while the mask stays, so that the mask is embedded once."""

    mask: LabelMap
    labels: torch.Tensor | None  # the mask on the device, unless the image is made without one
    predict: Predictor
    latent_shape: tuple[int, ...]
    tiling: Tiling


class Sampler:
    """MAISI, set up with the flags of `monai-trt generate` as keywords. Its interface is `sample` and `networks`."""

    def __init__(self, **settings: Any) -> None:
        self.job = make_job(settings)
        self.device = own_device()
        self.masks = Masks(self.job, self.device)
        self._scheduler = instantiate(self.job.definition, "noise_scheduler")
        self._context: _MaskContext | None = None
        self._slabs: dict[tuple[int, ...], Slabs] = {}  # chosen once for each size, since others need other engines
        self._next_noise: dict[int, Noise] = {}  # of the seed that is likely next

    def sample(self, seed: int = 0) -> Volume:
        """Generates the seed's volume. The same seed gives the same volume."""
        seed = integer("--seed", seed)
        check_range("--seed", seed, 0, LAST_SEED)
        self.check([seed])
        noise, timer = self._next_noise.pop(seed, None) or Noise(seed, self.device), StageTimer(self.device)
        with self._running():
            mask, warnings = self._mask(seed, noise, timer)
            context = self._context_for(mask)
            image, outliers, attempts = self._checked_image(context, noise, timer)
            with timer.timing("decode"):
                voxels, label = _to_host(stored_as(self.job.settings.dtype, image)), context.labels
                if label is not None and self.job.anatomy:
                    label = keep_anatomy(label, self.job.anatomy)
                labels = None if label is None else _to_host(label)

        file, tiling = self.masks.file(seed), context.tiling
        given: dict[str, Any] = {
            "seed": seed,
            "mask": file and str(file),
            "tile": list(tiling.tile),
            "overlap": tiling.overlap,
        }
        if labels is not None:
            given["anatomy"] = list(self.job.anatomy)
        if sizes := self.job.settings.anatomy_size:
            given["anatomy_size"] = anatomy_sizes.drawn_sizes(sizes, seed)
        if slabs := self._slabs.get(context.mask.size):
            given["slabs"] = slabs.count
        found = {"attempts": attempts, "outliers": outliers, "seconds": timer.seconds, "warnings": warnings}
        return Volume(voxels, labels, context.mask.affine.copy(), {**given, **found}, context.mask.digest)

    @cached_property
    def networks(self) -> Networks:
        """The networks, which are made and loaded on first use, and hooked unless `eager`."""
        job = self.job
        if job.settings.download and job.weights:
            tables = [anatomy_sizes.TABLE] if job.settings.anatomy_size else []
            download([*checkpoint_names(job).values(), *tables], job.weights)
        plans = job.cache / Path(job.settings.model).stem
        with ThreadPoolExecutor(1) as thread:  # filling and moving the weights leaves the interpreter free
            making = thread.submit(Networks, job, self.device)
            if not job.settings.eager and not any(plans.glob("*.plan")):
                import_tracers()
            networks = making.result()
        warn_of_skipped_steps(self._scheduler, job.steps, "--steps")
        if not job.settings.eager:
            networks.hook(plans, job.settings.seamless)
        return networks

    def check(self, seeds: Sequence[int]) -> None:
        """Refuse now what would fail at any of these seeds."""
        self.masks.check(seeds)
        _ = self.networks, self._mask_generator
        self.job.organ_sizes(seeds[0])  # last, since the networks' download brings its table

    def warm_up(self, seed: int) -> None:
        """Runs one tile or slab and one step of each network, which builds or loads its engine.

        The networks build side by side, as far as the memory has room for what each holds while it waits.
        """
        noise, mask = Noise(seed, self.device), self.masks.fetch(seed).result()
        decoders: list[Callable[[], None]] = [partial(self._decode_a_tile, noise, mask.size)]
        if self._mask_generator:
            decoders.append(partial(self._mask_generator.warm_up, noise, self.job.organ_sizes(seed)))
        tile_voxels = math.prod(image_tiling(self.job.definition, self.job.settings, mask.size).tile)
        denoising = denoising_gb(self.job.settings, mask.size)
        room = 0 if self.job.settings.max_memory or self.job.settings.eager else free_gb(self.device)
        if room < denoising + needed_gb(self.job.definition, self.job.settings, mask.size, tile_voxels):
            while decoders:  # first: verifying them takes the most memory, and no mask is in the way yet
                with self._running():
                    decoders.pop(0)()
        with self._running():
            # Or a mask would be cut from one of the large blocks that verification left, and hold all of it.
            torch.cuda.empty_cache()
            context = self._context_for(mask)
            if room >= 2 * denoising:
                latent = noise.latent(context.latent_shape, image_only=context.labels is None)
                unet, *controlnet = context.predict.first_calls(latent, self._scheduler.num_train_timesteps - 1)
                # The longest build starts first. The ControlNet's is last, since it can reuse the UNet's kernels.
                side_by_side([unet, *decoders, *controlnet])
            self._denoise(context, noise, steps=1)
            torch.cuda.empty_cache()

    def warm_up_decoder(self, noise: Noise, size: tuple[int, ...]) -> None:
        """Decodes one tile or slab of an image of this size, which builds or loads the decoder's engines."""
        with self._running():
            self._decode_a_tile(noise, size)

    def _decode_a_tile(self, noise: Noise, size: tuple[int, ...]) -> None:
        tile = image_tiling(self.job.definition, self.job.settings, size).tile
        self._decode(noise.latent((latent_shape(self.job.definition, size)[0], *tile)), size, warm_up=True)

    @contextmanager
    def _running(self) -> Iterator[None]:
        on_gpu, settings = self.device.type == "cuda", self.job.settings
        with (
            torch.cuda.device(self.device) if on_gpu else nullcontext(),
            capped(self.device, settings.max_memory),
            expandable_segments(self.device) if settings.max_memory or settings.seamless else nullcontext(),
            torch.inference_mode(False),  # or later calls outside that mode could not use what it keeps
            torch.no_grad(),
            torch.autocast("cuda", torch.float16, enabled=on_gpu),
        ):
            yield

    @cached_property
    def _mask_generator(self) -> MaskGenerator | None:
        job, settings = self.job, self.job.settings
        if not settings.anatomy_size:
            return None
        tiling = mask_tiling(job.definition, settings)
        return MaskGenerator(job.definition, self.networks, tiling, settings.mask_steps or 0)

    def _mask(self, seed: int, noise: Noise, timer: StageTimer) -> tuple[LabelMap, list[str]]:
        """And the warnings about it, if it was generated."""
        job, settings = self.job, self.job.settings
        if not self._mask_generator:
            return self.masks.fetch(seed).result(), []
        self._context = None
        with timer.timing("mask"):
            whole = self._mask_generator.generate(noise, job.organ_sizes(seed))
            mask = resample(whole, settings.size or job.definition["output_size"], settings.spacing)
            varied = augment(mask, seed) if settings.augment else mask
        warnings = list(filter(None, (crop_warning(job, whole, mask), *label_warnings(job, mask))))
        if job.anatomy and (names := missing_names(job.anatomy, labels_in(torch.from_numpy(mask.voxels)))):
            warnings.append(f"has no {names}, which --anatomy asks for")
        for warning in warnings:
            logger.warning("The mask of seed %d %s", seed, warning)
        return varied, [f"The mask {warning}" for warning in warnings]

    def _context_for(self, mask: LabelMap) -> _MaskContext:
        if self._context is not None and self._context.mask is mask:
            return self._context
        self._context = None  # two masks' bit planes need not fit together
        job, settings = self.job, self.job.settings
        labels = None if settings.image_only else torch.from_numpy(mask.voxels).to(self.device)
        region = job.region
        if job.takes_region and region is None and labels is not None:
            region = region_of(labels_in(labels), "the generated mask")
        class_label = job.modality.class_label if job.takes_modality else None
        condition = Condition.of(labels, mask.spacing, class_label, region, self.device)
        neutral = condition.neutral(labels) if settings.guidance else None
        predict = Predictor(self.networks, condition, neutral, settings.guidance or 0.0)
        tiling = image_tiling(job.definition, settings, mask.size)
        self._context = _MaskContext(mask, labels, predict, latent_shape(job.definition, mask.size), tiling)
        return self._context

    def _checked_image(
        self, context: _MaskContext, noise: Noise, timer: StageTimer
    ) -> tuple[torch.Tensor, dict[str, float], int]:
        """The first image that passes the quality check, else the very first; its outliers; the images made."""
        first, attempts = None, 1 + (self.job.settings.retries or 0)
        for attempt in range(1, attempts + 1):
            image, outliers = self._image(context, noise, timer)
            if not outliers:
                return image, outliers, attempt
            first = first or (image, outliers)
        assert first is not None
        return *first, attempts

    def _image(self, context: _MaskContext, noise: Noise, timer: StageTimer) -> tuple[torch.Tensor, dict[str, float]]:
        modality = self.job.modality
        with timer.timing("denoise"):
            latent = self._denoise(context, noise, self.job.steps)
            following = noise.seed + world_size()
            self._next_noise = {following: noise.following(following)}
        with timer.timing("decode"):
            image = modality.intensities(self._decode(latent, context.mask.size))
            if context.labels is None:
                return image, {}
            image.masked_fill_(context.labels == 0, modality.window[0])
            return image, find_outliers(image, context.labels) if modality.is_ct else {}

    def _denoise(self, context: _MaskContext, noise: Noise, steps: int) -> torch.Tensor:
        latent = noise.latent(context.latent_shape, image_only=context.labels is None)
        called = (getattr(self.networks, name, None) for name in ("diffusion_unet", "controlnet", "neutral_controlnet"))
        with unchanged(filter(None, called)):
            return denoise(context.predict, self._scheduler, latent, steps, noise.generator, self.job.settings.solver)

    def _decode(self, latent: torch.Tensor, size: tuple[int, ...], warm_up: bool = False) -> torch.Tensor:
        job, networks = self.job, self.networks
        # In fp32, since blending in fp16 would round the image to about 1 HU.
        latent = latent.float() / networks.scale_factor
        if not job.settings.seamless:
            return decode(networks.autoencoder, latent, image_tiling(job.definition, job.settings, size))[0, 0]
        if size not in self._slabs:
            self._slabs[size] = choose_slabs(job.definition, job.settings, size, self.device)
            if not warm_up and self._slabs[size].count > 1:  # verifying needs the memory in which slabs will wait
                decode_seamlessly(networks, latent, self._slabs[size], warm_up=True)
        slabs = self._slabs[size]
        if job.settings.max_memory and slabs.is_cramped and not warm_up:
            reserve_up_to_cap(self.device, slabs.kept_bytes)
        return decode_seamlessly(networks, latent, slabs, warm_up)[0, 0]


def _to_host(volume: torch.Tensor) -> np.ndarray:
    """In NIfTI's order, x fastest, which the GPU makes far sooner."""
    reordered = volume.permute(2, 1, 0).clone(memory_format=torch.contiguous_format)
    on_host = reordered.to("cpu", non_blocking=True)  # into pinned memory, which is faster
    if volume.is_cuda:
        torch.cuda.current_stream(volume.device).synchronize()
    return on_host.numpy().T
