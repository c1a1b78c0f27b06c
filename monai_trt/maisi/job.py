"""What the user asked for, checked and completed before anything is built."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_trt.maisi.definitions import Definition, argument, read_definition
from monai_trt.maisi.errors import MaisiError
from monai_trt.maisi.labels import LabelMap, read_label_map, resample
from monai_trt.maisi.phantom import draw_phantom
from monai_trt.maisi.sizes import Tiling, check_size, choose_tiling, format_size, latent_size

_SPACING_RANGE = (0.01, 100.0)  # mm. The UNet takes it times 100, in fp16
_LAST_SEED = 2**32 - 1  # torch's CPU generator ignores higher bits, so a larger seed would repeat a smaller one


@dataclass(frozen=True)
class Settings:
    """The flags of `monai-trt generate`. `None` leaves a value to the mask or the model."""

    output: Path
    cache: Path
    model: str = "demo"
    weights: Path | None = None
    mask: Path | None = None
    size: Sequence[int] | None = None
    spacing: Sequence[float] | None = None
    steps: int | None = None
    seed: int = 0
    samples: int = 1
    eager: bool = False


@dataclass(frozen=True)
class Job:
    settings: Settings
    definition: Definition
    labels: LabelMap
    latent_shape: tuple[int, ...]
    tiling: Tiling
    steps: int
    seeds: range


def plan_job(settings: Settings) -> Job:
    definition = read_definition(settings.model)
    steps = definition["num_inference_steps"] if settings.steps is None else settings.steps
    _check_range("--steps", steps, 1, argument(definition, "noise_scheduler", "num_train_timesteps"))
    _check_range("--samples", settings.samples, 1, _LAST_SEED)
    _check_range("--seed", settings.seed, 0, _LAST_SEED - settings.samples + 1)
    if settings.size:
        check_size(definition, settings.size)
    if settings.spacing:
        _check_spacing(settings.spacing)

    labels = _label_map(settings, definition)
    latent = latent_size(definition, labels.size)
    seeds = range(settings.seed, settings.seed + settings.samples)
    return Job(
        settings, definition, labels, (definition["latent_channels"], *latent), choose_tiling(latent), steps, seeds
    )


def _label_map(settings: Settings, definition: Definition) -> LabelMap:
    if settings.mask is None:
        return draw_phantom(settings.size or definition["output_size"], settings.spacing or definition["spacing"])
    labels = read_label_map(settings.mask)
    if not settings.size:
        check_size(definition, labels.size, "the mask's size")
    labels = resample(labels, settings.size or labels.size, settings.spacing)
    if not settings.spacing:
        _check_spacing(labels.spacing, "the mask's spacing")
    return labels


def _check_range(flag: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise MaisiError(f"{flag} must be from {low} to {high}, not {value}")


def _check_spacing(spacing: Sequence[float], what: str = "--spacing") -> None:
    low, high = _SPACING_RANGE
    if not all(low <= length <= high for length in spacing):
        raise MaisiError(f"{what} must be from {low:g} to {high:g} mm, not {format_size(spacing)}")
