"""What a user can ask for."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from monai_trt.maisi.errors import look_up
from monai_trt.maisi.values import Span, dtype, integer, named_spans, number, path, plain, several, switch, three

PathLike = str | os.PathLike[str]

_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("steps", "mask_steps", "retries"), integer),
    **dict.fromkeys(("guidance", "overlap", "max_memory"), number),
    **dict.fromkeys(("size", "tile"), partial(three, kind=int)),
    **dict.fromkeys(("anatomy", "region", "with_"), several),
    **dict.fromkeys(("download", "random_weights", "image_only", "augment", "seamless", "eager"), switch),
    **dict.fromkeys(("model", "weights", "mask", "cache"), path),
    "spacing": partial(three, kind=float),
    "anatomy_size": named_spans,
    "dtype": dtype,
}


@dataclass(frozen=True)
class Settings:
    """The flags of `monai-trt generate` that do not name a run's files. `None` leaves one to the mask or the model."""

    model: str = "demo"
    weights: PathLike | None = None
    download: bool = False
    random_weights: bool = False

    mask: PathLike | None = None
    with_: Sequence[str | int] | None = None
    augment: bool = False
    anatomy_size: Mapping[str, Span] | None = None
    image_only: bool = False
    anatomy: Sequence[str | int] | None = None

    size: Sequence[int] | None = None
    spacing: Sequence[float] | None = None
    modality: str | int | None = None
    region: Sequence[str] | None = None
    guidance: float | None = None
    steps: int | None = None
    solver: str = "euler"
    mask_steps: int | None = None
    retries: int | None = None
    dtype: str = "float32"

    seamless: bool = False
    tile: Sequence[int] | None = None
    overlap: float | None = None
    max_memory: float | None = None
    cache: PathLike | None = None
    eager: bool = False


def read_settings(asked: Mapping[str, Any]) -> Settings:
    """Parses the keywords of `Sampler`. Raises a `MaisiError` for an unknown one, or a value of the wrong type."""
    known, values = {field.name: field.name for field in fields(Settings)} | {"with": "with_"}, {}
    for keyword, value in asked.items():
        name = look_up("Sampler", keyword, known)
        read = None if value is None else _READERS.get(name)
        values[name] = read(f"--{name.strip('_').replace('_', '-')}", value) if read else plain(value)
    return Settings(**values)
