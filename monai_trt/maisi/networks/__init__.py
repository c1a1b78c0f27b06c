"""MAISI's networks, made from a model's definition."""

import copy
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import xxhash
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiDecoder
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets.controlnet import ControlNetConditioningEmbedding
from torch import nn
from torch.overrides import TorchFunctionMode

from monai_trt import trt_compile
from monai_trt.maisi.definitions import MODELS, Definition, check_counts, instantiate, read_definition
from monai_trt.maisi.errors import MaisiError
from monai_trt.maisi.job import Job
from monai_trt.maisi.networks.checkpoints import find_checkpoint, load_autoencoder, load_controlnet, load_unet
from monai_trt.maisi.networks.demo import load_demo_weights
from monai_trt.maisi.networks.stages import stages_of
from monai_trt.maisi.values import integer
from monai_trt.runs.errors import raised_as
from monai_trt.runs.files import make_folder

# MONAI refuses flash attention without CUDA, and half-precision norms work only under autocast.
_CUDA_ONLY = ("use_flash_attention", "norm_float16")
# Our name for each network, and that of its item in a definition.
_ITEMS = {
    "controlnet": "controlnet",
    "diffusion_unet": "diffusion_unet",
    "autoencoder": "autoencoder",
    "mask_unet": "mask_generation_diffusion",
    "mask_autoencoder": "mask_generation_autoencoder",
}


def build_network(
    model: str, name: str, device: torch.device | str = "cpu", *, seed: int = 0, **overrides: Any
) -> nn.Module:
    """One of MAISI's networks with seeded random weights, in evaluation mode.

    Args:
        model: what `--model` takes, such as "demo", "rflow" or "ddpm".
        name: "controlnet", "diffusion_unet", "autoencoder", "mask_unet" or "mask_autoencoder".
        device: where it will run. The weights do not depend on it.
        seed: chooses the weights. Torch's global generator is left as it was.
        overrides: constructor arguments to replace, such as `norm_float16=False` for an fp32 run on a GPU.
    """
    return _build(read_definition(model), name, torch.device(device), integer("seed", seed), **overrides)


def checkpoint_names(job: Job) -> dict[str, str]:
    """The networks that a job runs, each with the name of its checkpoint."""
    names = ["diffusion_unet", "autoencoder"]
    names = names if job.settings.image_only else ["controlnet", *names]
    names += ["mask_unet", "mask_autoencoder"] if job.settings.anatomy_size else []
    return {name: job.definition[f"trained_{_ITEMS[name].removesuffix('_unet')}_path"] for name in names}


class Networks(nn.Module):
    """The networks of one job. Those that it does not run are `None`."""

    controlnet: Any
    diffusion_unet: Any
    autoencoder: Any
    mask_unet: Any
    mask_autoencoder: Any
    _plans: Path | None = None  # their folder, once they are hooked

    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__()
        self.device, self.scale_factor, self.mask_scale_factor = device, 1.0, 1.0
        self.origin, names = _origin(job), checkpoint_names(job)
        advice = "--download fetches the published ones"
        if job.settings.model == "demo":
            advice = "demo has its own weights: leave out --weights, or give the --model that yours are for"
        files = job.weights and {name: find_checkpoint(job.weights, file, advice) for name, file in names.items()}
        seed = 0 if self.origin == "random" else None
        for name in _ITEMS:
            setattr(self, name, _build(job.definition, name, device, seed) if name in names else None)

        if files:
            self._load(files)
        elif self.origin == "toy":
            self.scale_factor = load_demo_weights(self)

    def hook(self, folder: Path, seamless: bool) -> None:
        """Hooks the networks, with their plans in `folder`.

        With `seamless`, the decoder is hooked only on first use.
        """
        with raised_as(MaisiError):
            make_folder(folder)
        self._plans = folder
        for name, _ in self.named_children():
            if not (seamless and name == "autoencoder"):
                # Decoding never calls an autoencoder's own forward().
                self._hooked(name, "decoder" if name.endswith("autoencoder") else None)

    def hooked_autoencoder(self) -> Any:
        """The autoencoder, with its decoder hooked if `hook` was called."""
        return self._hooked("autoencoder", "decoder")

    def hooked_stages(self) -> nn.ModuleList:
        """The decoder as stages, which are hooked if `hook` was called."""
        if not hasattr(self, "decoder_stages"):
            self.decoder_stages = stages_of(self.autoencoder.decoder)
            self._hooked("decoder_stages", [name for name, _ in self.decoder_stages.named_children()])
        return self.decoder_stages

    def second_controlnet(self) -> nn.Module | None:
        """A copy of the ControlNet that shares its weights and its plan, for the neutral mask of guidance.

        One hook keeps the embedding of only one mask.
        """
        if self.controlnet is not None and not hasattr(self, "neutral_controlnet"):
            weights = {id(weight): weight for weight in self.controlnet.parameters()}
            self.neutral_controlnet = copy.deepcopy(self.controlnet, weights).eval()
        return getattr(self, "neutral_controlnet", None)

    def digest(self) -> str:
        """A digest of the scale factors and all parameters. Stamps are made from it, so it must not change."""
        hasher = xxhash.xxh3_128(repr((self.scale_factor, self.mask_scale_factor)).encode())
        for weight in self.parameters():
            hasher.update(weight.detach().cpu().contiguous().numpy().data)
        return hasher.hexdigest()

    def _hooked(self, name: str, submodule: str | list[str] | None) -> nn.Module:
        network, args = self.get_submodule(name), {"hoist": ["controlnet_cond"]} if name == "controlnet" else {}
        # Each of a job's few sizes is used for long, and a seed's volume should not depend on earlier jobs' sizes.
        return (
            trt_compile(network, self._plans / name, args | {"dynamic": False}, submodule) if self._plans else network
        )

    def _load(self, files: dict[str, Path]) -> None:
        self.scale_factor = load_unet(self.diffusion_unet, files["diffusion_unet"])
        load_autoencoder(self.autoencoder, files["autoencoder"])
        if "controlnet" in files:
            load_controlnet(self.controlnet, files["controlnet"], self.diffusion_unet)
        if "mask_unet" in files:
            self.mask_scale_factor = load_unet(self.mask_unet, files["mask_unet"])
            load_autoencoder(self.mask_autoencoder, files["mask_autoencoder"])


def _origin(job: Job) -> str:
    """Where the job's weights come from: "files", "toy" or "random". A published model is random only on request."""
    model = job.settings.model
    if job.weights:
        return "files"
    if job.settings.random_weights or model not in MODELS:
        return "random"
    if model == "demo":
        return "toy"
    raise MaisiError(
        f"{model} has no weights. Add --download to fetch them, or --weights DIR. For timing only, add --random-weights"
    )


def _build(definition: Definition, name: str, device: torch.device, seed: int | None, **overrides: Any) -> Any:
    """Without a `seed`, the weights are left undefined, for a checkpoint to fill."""
    key = f"{_ITEMS.get(name)}_def"
    if key not in definition:
        names = [known for known, item in _ITEMS.items() if f"{item}_def" in definition]
        raise MaisiError(f"unknown network {name!r}: choose from {', '.join(names)}")
    check_counts(definition, key)
    if device.type != "cuda":
        overrides = {option: False for option in _CUDA_ONLY if option in definition[key]} | overrides

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed or 0)
        with _WithoutInitialisation() if seed is None else nullcontext():
            network = instantiate(definition, key, **overrides)
        if seed is not None:
            _randomise_weights(network)
    return network.eval().to(device)


class _WithoutInitialisation(TorchFunctionMode):
    """Skips the random initialisation of parameters, which takes seconds for the published networks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (nn.init.kaiming_uniform_, nn.init.uniform_) and isinstance(kwargs.get("tensor"), nn.Parameter):
            return kwargs["tensor"]
        return func(*args, **kwargs)


@torch.no_grad()
def _randomise_weights(network: nn.Module) -> None:
    """Adjusts a new network's random weights so that its output depends on every input. Uses torch's generator."""
    # MONAI zeroes the last convolution of each block. The output would be zero, and any engine would match it.
    for convolution in _convolutions(network):
        if not convolution.weight.any():
            convolution.reset_parameters()

    for module in network.modules():
        if isinstance(module, ControlNetConditioningEmbedding):
            # There are no norms here, so with the default gain the mask fades away before it reaches the trunk.
            for convolution in _convolutions(module):
                nn.init.normal_(convolution.weight, std=2 / convolution.weight[0].numel() ** 0.5)
        elif isinstance(module, DiffusionModelUNetMaisi) and module.include_spacing_input:
            # Spacing arrives multiplied by 100, and would drown every other input.
            module.spacing_layer[0].weight /= 100
        elif isinstance(module, MaisiDecoder):
            # Images are clipped to 0..1, so aim at the middle.
            last = _convolutions(module)[-1]
            last.weight *= 0.2
            last.get_parameter("bias").fill_(0.5)


def _convolutions(module: nn.Module) -> list[nn.Conv3d]:
    return [child for child in module.modules() if isinstance(child, nn.Conv3d)]
