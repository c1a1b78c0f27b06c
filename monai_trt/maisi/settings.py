"""What a user can ask for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    """The flags of `monai-trt generate` that do not name a run's files. `None` leaves one to the mask or the model."""

    model: str = "demo"
    weights: PathLike | None = None
    download: bool = False

    mask: PathLike | None = None
    anatomy_size: Mapping[str, float] | None = None
    image_only: bool = False
    anatomy: Sequence[str | int] | None = None

    size: Sequence[int] | None = None
    spacing: Sequence[float] | None = None
    modality: str | int | None = None
    region: Sequence[str] | None = None
    guidance: float | None = None
    steps: int | None = None
    mask_steps: int | None = None
    retries: int | None = None

    tile: Sequence[int] | None = None
    overlap: float | None = None
    max_memory: float | None = None
    cache: PathLike | None = None
    eager: bool = False
