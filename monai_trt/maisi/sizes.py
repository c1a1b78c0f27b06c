"""Which sizes a model can take, and the latent and tiles that follow from a size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from monai_trt.maisi.definitions import Definition, argument
from monai_trt.maisi.errors import MaisiError

_SPLIT_PADDING = 3  # how far each slice of a MaisiConvolution reaches into its neighbours


@dataclass(frozen=True)
class Tiling:
    """The window that the decoder sees, in latent voxels, and the fraction that neighbours share."""

    tile: tuple[int, ...]
    overlap: float


def latent_size(definition: Definition, size: Sequence[int]) -> tuple[int, ...]:
    return tuple(length // _reduction(definition, "autoencoder_def") for length in size)


def choose_tiling(latent: Sequence[int]) -> Tiling:
    """The decoder's norms see one tile at a time, so the tile changes the image: it depends on the size alone."""
    # NVIDIA's default, and its setting for 512³ in 24 GB. Both stay under classic TensorRT's 2³¹ elements a tensor.
    largest, overlap = ((48, 48, 48), 0.6666) if math.prod(latent) <= 64**3 else ((64, 64, 48), 0.4)
    tile = tuple(map(min, largest, latent))
    return Tiling(tile, 0.0 if tile == tuple(latent) else overlap)


def check_size(definition: Definition, size: Sequence[int], what: str = "size") -> None:
    """Refuse a size at which the networks would fail, or would quietly return another size."""
    if problem := _problem(definition, size):
        raise MaisiError(f"cannot generate at {what} {format_size(size)}: {problem}")


def format_size(size: Sequence[float]) -> str:
    return " x ".join(str(round(length, 3)) for length in size)


def _problem(definition: Definition, size: Sequence[int]) -> str | None:
    limit = definition["max_output_size"]
    if math.prod(size) > math.prod(limit):
        return f"this model takes as many voxels as {format_size(limit)} at most. Choose a smaller --size"

    autoencoder = definition["autoencoder_def"]
    reduction, splits = _reduction(definition, "autoencoder_def"), autoencoder["num_splits"]
    # Each level of the UNet halves the latent, and its skip connections need the halves to be whole.
    multiples = [reduction * _reduction(definition, "diffusion_unet_def")] * 3
    smallest = list(multiples)
    if splits > 1:
        # The decoder's convolutions cut one axis into slices, and lose voxels unless those are equal and thick enough.
        axis = autoencoder["dim_split"]
        multiples[axis] = math.lcm(multiples[axis], reduction * splits)
        smallest[axis] = math.ceil(reduction * splits * _SPLIT_PADDING / multiples[axis]) * multiples[axis]

    nearest = [max(low, round(n / step) * step) for n, step, low in zip(size, multiples, smallest, strict=True)]
    if nearest != list(size):
        return (
            f"this model needs multiples of {format_size(multiples)}, from {format_size(smallest)} up. "
            f"Try --size {' '.join(map(str, nearest))}"
        )
    return None


def _reduction(definition: Definition, key: str) -> int:
    return 2 ** (len(argument(definition, key, "num_channels")) - 1)
