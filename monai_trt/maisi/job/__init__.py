"""What the user asked for, checked and completed before anything is built."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from monai_trt.maisi.definitions import MODELS, Definition, argument, check_fit, class_of, read_definition
from monai_trt.maisi.errors import MaisiError, check_range, look_up
from monai_trt.maisi.job.anatomy_sizes import check_sizes, complete_sizes, drawn_sizes
from monai_trt.maisi.job.modality import Modality, check_trained_on
from monai_trt.maisi.job.settings import Settings, read_settings
from monai_trt.maisi.job.sizes import check_mask_latent, check_size, check_spacing, format_size
from monai_trt.maisi.labels.anatomy import REGIONS, label_id
from monai_trt.maisi.schedulers import RFlowScheduler
from monai_trt.options import user_cache
from monai_trt.values import brief

_MASK_PARTS = ("diffusion_def", "autoencoder_def", "noise_scheduler", "latent_shape")
_RETRIES = 2


@dataclass(frozen=True)
class Job:
    """Checked settings, with the model's definition and all that follows from the two."""

    settings: Settings  # with the model's defaults filled in
    definition: Definition
    cache: Path
    weights: Path | None
    modality: Modality
    takes_modality: bool
    takes_region: bool
    region: tuple[int, int] | None  # if it does not come from each mask
    anatomy: tuple[int, ...]
    wanted: tuple[int, ...]  # the labels of --with

    @property
    def steps(self) -> int:
        """The number of denoising steps."""
        return self.settings.steps or 0

    def organ_sizes(self, seed: int) -> list[float]:
        """The ten sizes from which this seed's mask is generated. Empty without `--anatomy-size`."""
        sizes = self.settings.anatomy_size
        return complete_sizes(drawn_sizes(sizes, seed), self.weights) if sizes else []


def make_job(asked: dict[str, Any]) -> Job:
    """Checks and completes the keywords of `Sampler`. Raises a `MaisiError` that names the wrong flag."""
    settings = read_settings(asked)
    definition = read_definition(os.fspath(settings.model))
    settings = _with_defaults(settings, definition)
    _check_sources(settings, definition)
    check_fit(definition, takes_mask=not settings.image_only, makes_mask=bool(settings.anatomy_size))
    _check_numbers(settings, definition)
    _check_solver(settings, definition)

    classes = argument(definition, "diffusion_unet_def", "num_class_embeds")
    takes_region = bool(argument(definition, "diffusion_unet_def", "include_top_region_index_input"))
    cache = Path(settings.cache or user_cache())
    weights = Path(settings.weights) if settings.weights else cache / "weights" if settings.download else None
    return Job(
        settings=settings,
        definition=definition,
        cache=cache,
        weights=weights,
        modality=_modality(settings, definition, classes),
        takes_modality=classes is not None,
        takes_region=takes_region,
        region=_region(settings, takes_region),
        anatomy=_anatomy(settings),
        wanted=tuple(dict.fromkeys(label_id(name, "--with") for name in settings.with_ or ())),
    )


def _with_defaults(settings: Settings, definition: Definition) -> Settings:
    defaults = {
        "dtype": Settings.dtype,
        "solver": Settings.solver,
        "steps": definition["num_inference_steps"],
        "modality": definition.get("modality", "ct"),
        "guidance": float(definition.get("cfg_guidance_scale", 0)),
        # Other weights than the user's would fail the quality check however often they tried.
        "retries": _RETRIES if settings.weights or settings.download else 0,
    }
    if settings.anatomy_size and "mask_generation_noise_scheduler" in definition:
        defaults["mask_steps"] = argument(definition, "mask_generation_noise_scheduler", "num_train_timesteps")
    image_only = settings.image_only or "controlnet_def" not in definition
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    sizes = check_sizes(settings.anatomy_size) if settings.anatomy_size else None
    return replace(settings, model=os.fspath(settings.model), image_only=image_only, anatomy_size=sizes, **unset)


def _check_sources(settings: Settings, definition: Definition) -> None:
    for name in ("weights", "mask"):
        if getattr(settings, name) == "":
            raise MaisiError(f"--{name} is empty: give a path, or leave it out")
    if settings.weights and (weights := Path(settings.weights)).is_file():
        raise MaisiError(f"--weights takes the folder of the checkpoints, not a file. Try --weights {weights.parent}")
    if settings.random_weights and (settings.weights or settings.download):
        raise MaisiError("--random-weights loads no weights: leave it out, or leave out --weights and --download")
    if settings.mask and settings.anatomy_size:
        raise MaisiError("--mask gives a mask and --anatomy-size generates one: choose one of them")
    cause = "--image-only uses no mask" if "controlnet_def" in definition else f"{settings.model} has no ControlNet"
    if settings.image_only and (settings.mask or settings.anatomy_size or settings.anatomy):
        raise MaisiError(f"{cause}, so --mask, --anatomy-size and --anatomy do not apply")
    if settings.image_only and (settings.with_ or settings.augment):
        raise MaisiError(f"{cause}, so --with and --augment do not apply")
    if settings.with_ and not settings.mask:
        raise MaisiError("--with picks among your masks: give their folder with --mask")
    if settings.anatomy_size and any(f"mask_generation_{part}" not in definition for part in _MASK_PARTS):
        raise MaisiError(f"{settings.model} has no mask networks for --anatomy-size. Use --model rflow or ddpm")
    if settings.mask_steps is not None and not settings.anatomy_size:
        raise MaisiError("--mask-steps applies only to masks generated with --anatomy-size")
    if settings.seamless and (settings.tile or settings.overlap is not None) and not settings.anatomy_size:
        raise MaisiError("--seamless uses no tiles: leave out --tile and --overlap. --max-memory bounds its memory")
    if settings.download and settings.model == "demo":
        raise MaisiError("demo has no published weights to download. Add --model rflow")


def _check_numbers(settings: Settings, definition: Definition) -> None:
    for flag, count, scheduler in (
        ("--steps", settings.steps, "noise_scheduler"),
        ("--mask-steps", settings.mask_steps, "mask_generation_noise_scheduler"),
    ):
        if count is not None:
            check_range(flag, count, 1, argument(definition, scheduler, "num_train_timesteps"))
    check_range("--guidance", settings.guidance or 0, 0, 100)
    check_range("--retries", settings.retries or 0, 0, 100)
    check_range("--overlap", settings.overlap or 0, 0, 0.9)
    if settings.max_memory is not None and not settings.max_memory > 0:
        raise MaisiError(f"--max-memory must be a positive number of GB, not {settings.max_memory}")
    if settings.size:
        check_size(definition, settings.size)
    if settings.anatomy_size:
        check_mask_latent(definition)
    if settings.tile and min(settings.tile) < 1:
        raise MaisiError(f"--tile must be positive, not {format_size(settings.tile)}")
    if settings.spacing:
        check_spacing(settings.spacing)


def _check_solver(settings: Settings, definition: Definition) -> None:
    if settings.solver not in ("euler", "multistep"):
        raise MaisiError(f"--solver takes euler or multistep, not {brief(settings.solver)}")
    if settings.solver == "multistep" and not issubclass(class_of(definition, "noise_scheduler"), RFlowScheduler):
        raise MaisiError(f"{settings.model} is no rectified flow: leave out --solver, or use --model rflow")


def _modality(settings: Settings, definition: Definition, classes: int | None) -> Modality:
    modality = Modality.named(str(settings.modality))
    if classes is not None:
        check_range("--modality", modality.class_label, 0, classes - 1)
    elif modality != Modality.named("ct"):
        raise MaisiError(f"{settings.model} has no modality input and makes plain CT: leave out --modality")
    elif settings.guidance and settings.image_only:
        raise MaisiError(f"{settings.model} has no modality input, so --guidance needs a mask")
    # A config's own weights may have been trained on anything.
    if settings.model in MODELS or settings.download:
        check_trained_on(modality, definition["trained_diffusion_path"], settings.model)
    return modality


def _region(settings: Settings, takes_region: bool) -> tuple[int, int] | None:
    if settings.region is None:
        return (REGIONS["chest"], REGIONS["abdomen"]) if takes_region and settings.image_only else None
    if not takes_region:
        raise MaisiError(f"{settings.model} has no body region input: leave out --region, or use --model ddpm")
    region = [look_up("--region", name, REGIONS) for name in settings.region]
    if len(region) != 2 or region[0] > region[1]:
        raise MaisiError(f"--region takes the top and then the bottom, in the order {', '.join(REGIONS)}")
    return region[0], region[1]


def _anatomy(settings: Settings) -> tuple[int, ...]:
    anatomy = tuple(map(label_id, settings.anatomy or ()))
    if len(set(anatomy)) < len(anatomy):
        raise MaisiError("--anatomy names a label twice")
    return anatomy
