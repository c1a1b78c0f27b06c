"""The networks and inputs that are measured. All but the `-trained` ones have seeded random weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from monai.networks import nets
from torch import nn

from monai_trt.bench.foundation import ConvNeXtClassifier, SamEncoder, VisionTransformer
from monai_trt.bench.trained import CHECKPOINTS
from monai_trt.maisi import build_network


@dataclass(frozen=True)
class Workload:
    """A network with the inputs on which it is measured."""

    network: nn.Module
    inputs: dict[str, Any]
    args: dict[str, Any] = field(default_factory=dict)  # for trt_compile


@dataclass(frozen=True)
class Setting:
    """Where the benchmark runs, and at which size."""

    device: torch.device
    quick: bool
    profile: bool = False

    @property
    def small(self) -> bool:
        """Whether the inputs are small. Only `quick` makes the networks small too."""
        return self.quick or self.device.type != "cuda"

    @property
    def maisi(self) -> str:
        """The name of the MAISI model to measure."""
        return "demo" if self.quick else "rflow"

    def noise(self, *shape: int, half: bool = False) -> torch.Tensor:
        """Returns normal noise. `half` gives fp16 on a GPU, as in MAISI's sampling loop."""
        return torch.randn(shape).to(self.device, torch.float16 if half and self.device.type == "cuda" else None)

    def volume(self, batch: int, channels: int, size: int, half: bool = False) -> torch.Tensor:
        """Returns a batch of cubes of noise."""
        return self.noise(batch, channels, size, size, size, half=half)

    def scan(self, batch: int, channels: int, *sizes: int) -> torch.Tensor:
        """Smoothed noise. A small one has about a third of each size, in multiples of 32."""
        sizes = tuple(size if size < 32 or not self.small else max(size // 96, 1) * 32 for size in sizes)
        smooth = nn.functional.avg_pool3d(self.noise(batch, channels, *(size + 4 for size in sizes)), 5, 1)
        return smooth / smooth.std()


def _denoising(setting: Setting, size: int) -> dict[str, Any]:
    timesteps, modality = torch.tensor([700.5], device=setting.device), torch.tensor([1], device=setting.device)
    return {"x": setting.volume(1, 4, size, half=True), "timesteps": timesteps, "class_labels": modality}


def _unet(size: int, setting: Setting, **args: Any) -> Workload:
    inputs = _denoising(setting, size // 4 if setting.small else size)
    inputs["spacing_tensor"] = torch.full((1, 3), 150, dtype=inputs["x"].dtype, device=setting.device)
    return Workload(build_network(setting.maisi, "diffusion_unet", setting.device), inputs, args)


def _controlnet(size: int, setting: Setting) -> Workload:
    size = size // 8 if setting.small else size
    inputs = _denoising(setting, size)
    bits = torch.empty(1, 8, *[4 * size] * 3, dtype=inputs["x"].dtype, device=setting.device).bernoulli_()
    network = build_network(setting.maisi, "controlnet", setting.device)
    return Workload(network, inputs | {"controlnet_cond": bits}, {"hoist": ["controlnet_cond"]})


def _decoder(size: int, setting: Setting) -> Workload:
    decoder = build_network(setting.maisi, "autoencoder", setting.device).get_submodule("decoder")
    nn.init.zeros_(list(decoder.parameters())[-1])  # a constant offset would flatter every relative error
    return Workload(decoder, {"x": setting.volume(1, 4, size // 4 if setting.small else size, half=True)})


def _swin_unetr(setting: Setting) -> Workload:
    features, (batch, size) = 12 if setting.quick else 48, (1, 64) if setting.small else (4, 96)
    return Workload(nets.SwinUNETR(1, 14, feature_size=features), {"x_in": setting.volume(batch, 1, size)})


def _segresnet(setting: Setting) -> Workload:
    filters, size = 8 if setting.quick else 32, 32 if setting.small else 96
    return Workload(nets.SegResNet(init_filters=filters, out_channels=105), {"x": setting.volume(1, 1, size)})


def _vista3d(setting: Setting) -> Workload:
    encoder = nets.vista3d132(16 if setting.quick else 48).get_submodule("image_encoder.encoder")
    return Workload(encoder, {"x": setting.volume(1, 1, 32 if setting.small else 128)})


def _unet_2d(setting: Setting) -> Workload:
    batch, size = (2, 128) if setting.small else (16, 512)
    network = nets.UNet(2, 3, 4, (32, 64, 128, 256, 512), (2, 2, 2, 2), num_res_units=2)
    return Workload(network, {"x": setting.noise(batch, 3, size, size)})


def _nnunet(setting: Setting, is_thick: bool = False) -> Workload:
    """The network that nnU-Net plans for even voxels, or for thick slices."""
    filters = [4, 8, 8, 8, 8, 8] if setting.quick else [32, 64, 128, 256, 320, 320]
    kernels: list[Any] = [(1, 3, 3), (1, 3, 3), 3, 3, 3, 3] if is_thick else [3] * 6
    strides: list[Any] = [1, (1, 2, 2), (1, 2, 2), 2, 2, (1, 2, 2)] if is_thick else [1, 2, 2, 2, 2, 2]
    inputs, classes, sizes = (2, 3, (20, 320, 256)) if is_thick else (1, 25, (192 if setting.small else 128,) * 3)
    network = nets.DynUNet(3, inputs, classes, kernels, strides, strides[1:], filters=filters)
    return Workload(network, {"x": setting.scan(1, inputs, *sizes)})


def _unetr(setting: Setting) -> Workload:
    x = setting.scan(4, 1, 96, 96, 96)
    return Workload(nets.UNETR(1, 14, x.shape[2:]), {"x_in": x})


def _mednext(setting: Setting) -> Workload:
    network = nets.MedNeXt(3, 8 if setting.quick else 32, 1, 14, kernel_size=3, use_residual_connection=True)
    return Workload(network, {"x": setting.scan(1, 1, 128, 128, 128)})


def _densenet(setting: Setting) -> Workload:
    return Workload(nets.DenseNet121(3, 1, 2), {"x": setting.scan(4, 1, 96, 96, 96)})


def _resnet(setting: Setting) -> Workload:
    network = nets.resnet50(spatial_dims=3, n_input_channels=1, num_classes=2, conv1_t_stride=2)
    return Workload(network, {"x": setting.scan(4, 1, 128, 128, 96)})


def _vnet(setting: Setting) -> Workload:
    return Workload(nets.VNet(3, 1, 2), {"x": setting.scan(1, 1, 128, 128, 96)})


def _vit_l(setting: Setting) -> Workload:
    network = VisionTransformer(width=64, depth=2, heads=2) if setting.quick else VisionTransformer()
    return Workload(network, {"x": setting.noise(1 if setting.small else 128, 3, 224, 224)})


def _sam(setting: Setting) -> Workload:
    size = 256 if setting.small else 1024
    network = SamEncoder(size, width=64, depth=3, heads=2) if setting.quick else SamEncoder(size)
    return Workload(network, {"x": setting.noise(1, 3, size, size)})


def _convnext(setting: Setting) -> Workload:
    network = ConvNeXtClassifier(16, (1, 1, 2, 1)) if setting.quick else ConvNeXtClassifier()
    return Workload(network, {"x": setting.noise(1 if setting.small else 64, 3, 224, 224)})


def _trained(name: str, batch: int, setting: Setting) -> Workload:
    return Workload(CHECKPOINTS[name].load(), {"x": setting.noise(1 if setting.small else batch, 3, 224, 224)})


def _efficientnet(setting: Setting) -> Workload:
    """Its batch norms get the statistics of some images, or the signal would fade to nothing."""
    network = nets.EfficientNetBN("efficientnet-b0", pretrained=False)
    x = setting.noise(4, 3, 64, 64) if setting.small else setting.noise(64, 3, 224, 224)
    torch.optim.swa_utils.update_bn([x[:4].cpu()], network)
    return Workload(network, {"inputs": x})


def _nnunet_2d(setting: Setting) -> Workload:
    """The network that nnU-Net plans for slices."""
    filters, strides = [4, *[8] * 7] if setting.quick else [32, 64, 128, 256, *[512] * 4], [1, *[2] * 7]
    batch, size = (1, 256) if setting.small else (12, 512)
    network = nets.DynUNet(2, 1, 4, [3] * 8, strides, strides[1:], filters=filters)
    return Workload(network, {"x": setting.noise(batch, 1, size, size)})


WORKLOADS: dict[str, Callable[[Setting], Workload]] = {
    "unet-64": partial(_unet, 64),
    "unet-64-fine": partial(_unet, 64, tolerance=3e-3),
    "unet-128": partial(_unet, 128),
    "controlnet-128": partial(_controlnet, 128),
    "decoder-48": partial(_decoder, 48),
    "decoder-80": partial(_decoder, 80),
    "swin-unetr": _swin_unetr,
    "segresnet": _segresnet,
    "vista3d": _vista3d,
    "unet-2d": _unet_2d,
    "nnunet": _nnunet,
    "nnunet-thick": partial(_nnunet, is_thick=True),
    "unetr": _unetr,
    "mednext": _mednext,
    "densenet": _densenet,
    "resnet": _resnet,
    "vnet": _vnet,
    "vit-l": _vit_l,
    "sam": _sam,
    "convnext": _convnext,
    "efficientnet": _efficientnet,
    "nnunet-2d": _nnunet_2d,
    "vit-l-trained": partial(_trained, "vit-l-trained", 128),
    "convnext-trained": partial(_trained, "convnext-trained", 64),
}
SEEDED = [name for name in WORKLOADS if name not in CHECKPOINTS]  # which need no download
SAME_FOR_PEERS = ("unet-64-fine",)  # as another workload, so they are not measured again
QUICK = ("segresnet", "unet-2d")


def make_workload(name: str, setting: Setting) -> Workload:
    """Returns the named workload on the setting's device, seeded and in eval mode."""
    torch.manual_seed(0)
    work = WORKLOADS[name](setting)
    work.network.to(setting.device).eval()
    return work
