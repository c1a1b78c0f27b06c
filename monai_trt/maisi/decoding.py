"""From a latent image to Hounsfield units."""

from typing import cast

import numpy as np
import torch
from monai.inferers import sliding_window_inference

from monai_trt.maisi.errors import MaisiError
from monai_trt.maisi.networks import Networks
from monai_trt.maisi.sizes import Tiling

HU_RANGE = (-1000.0, 1000.0)


def decode(networks: Networks, latent: torch.Tensor, tiling: Tiling, progress: bool = False) -> torch.Tensor:
    """The decoder's image, nominally in 0..1. Every tile has one shape, so one engine serves them all."""

    def decode_tile(tile: torch.Tensor) -> torch.Tensor:
        return networks.autoencoder.decode_stage_2_outputs(tile).float()

    # Tiles are blended in the latent's dtype, and the Gaussian's tails are too small for fp16.
    latent = latent.float() / networks.scale_factor
    if latent.shape[2:] == tiling.tile:
        return decode_tile(latent)
    image = sliding_window_inference(
        latent, tiling.tile, 1, decode_tile, overlap=tiling.overlap, mode="gaussian", progress=progress
    )
    return cast(torch.Tensor, image)


def to_hounsfield(image: torch.Tensor) -> np.ndarray:
    # Before clipping, which would hide an infinity.
    if not image.isfinite().all():
        raise MaisiError("the networks gave an image that is not finite, so it was not written. Check the weights")
    low, high = HU_RANGE
    return (image[0, 0].clamp(0, 1) * (high - low) + low).cpu().numpy()
