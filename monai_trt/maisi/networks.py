"""MAISI's networks, made from a model's definition."""

from pathlib import Path
from typing import Any

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi
from torch import nn

from monai_trt.maisi.checkpoints import load_checkpoints
from monai_trt.maisi.definitions import Definition, instantiate, read_definition
from monai_trt.maisi.errors import MaisiError
from monai_trt.maisi.random_weights import enliven

# MONAI refuses flash attention without CUDA, and half-precision norms work only under autocast.
_CUDA_ONLY = ("use_flash_attention", "norm_float16")


def build_network(
    model: str, name: str, device: torch.device | str = "cpu", *, seed: int = 0, **overrides: Any
) -> nn.Module:
    """One of MAISI's networks with seeded random weights, in evaluation mode.

    Args:
        model: "demo" or "rflow".
        name: "controlnet", "diffusion_unet" or "autoencoder".
        device: where it will run. The weights do not depend on it.
        seed: chooses the weights. Torch's global generator is left as it was.
        overrides: constructor arguments to replace, such as `norm_float16=False` for an fp32 run on a GPU.
    """
    return _build(read_definition(model), name, torch.device(device), seed, **overrides)


class Networks(nn.Module):
    """The three networks that turn a label map into an image. `weights` is a folder of checkpoints."""

    def __init__(self, definition: Definition, device: torch.device, weights: Path | None = None) -> None:
        super().__init__()
        self.controlnet = _build(definition, "controlnet", device)
        self.diffusion_unet = _build(definition, "diffusion_unet", device)
        self.autoencoder: AutoencoderKlMaisi = _build(definition, "autoencoder", device)
        self.scale_factor = 1.0 if weights is None else load_checkpoints(self, definition, weights)


def _build(definition: Definition, name: str, device: torch.device, seed: int = 0, **overrides: Any) -> Any:
    key = f"{name}_def"
    if key not in definition:
        names = [known.removesuffix("_def") for known in definition if known.endswith("_def")]
        raise MaisiError(f"unknown network {name!r}: choose from {', '.join(names)}")
    if device.type != "cuda":
        overrides = {option: False for option in _CUDA_ONLY if option in definition[key]} | overrides

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = instantiate(definition, key, **overrides)
        enliven(network)
    return network.eval().to(device)
