"""Small 3D networks through every stage, which show whether this machine can run engines and our kernels."""

import logging
import tempfile
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from torch import nn

from monai_trt.errors import RunError
from monai_trt.hook import Hook
from monai_trt.options import Options
from monai_trt.reporting import Status
from monai_trt.runtime.cuda.launch import kernel_names

_MOST_WARNINGS = 1000


@dataclass(frozen=True)
class Trial:
    """An engine that was built, agreed with PyTorch and answered a call."""

    status: Status
    kernels: list[str]  # those in its plan that are not the backend's
    warnings: list[str]


def try_the_backend(backend: str, device: torch.device) -> Trial:
    """Runs 3D convolutions, a norm and a matmul in the backend alone. Raises TrtCompileError if that fails."""
    layers = nn.Conv3d(1, 8, 3), nn.InstanceNorm3d(8), nn.ReLU(), nn.ConvTranspose3d(8, 8, 2, 2), nn.Linear(28, 2)
    return _try(nn.Sequential(*layers), (1, 1, 16, 16, 16), Options(backend=backend, kernels="none"), device)


def try_our_kernels(device: torch.device) -> Trial:
    """Runs layers in our kernels, with TensorRT between them. Raises TrtCompileError if that fails."""
    return _try(network_for_kernels(), (1, 1, 96, 96, 96), Options(backend="tensorrt"), device)


def network_for_kernels() -> nn.Module:
    """Returns a network whose norm needs NVRTC, and whose dilated depthwise layer is by far fastest in Triton."""
    return nn.Sequential(
        *(nn.Conv3d(1, 32, 1), nn.Conv3d(32, 32, 3, padding=1), nn.InstanceNorm3d(32), nn.ReLU()),
        *(nn.Conv3d(32, 32, 3, padding=2, dilation=2, groups=32), nn.Tanh(), nn.Conv3d(32, 2, 1)),
    )


def _try(network: nn.Module, shape: tuple[int, ...], options: Options, device: torch.device) -> Trial:
    logger, heard = logging.Logger("trial", logging.WARNING), BufferingHandler(_MOST_WARNINGS)
    logger.addHandler(heard)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        hook = Hook(network.to(device).eval(), str(Path(folder, "trial")), options, logger)
        hook(torch.randn(shape, device=device))
        if not (status := hook.status("")).engine_calls:
            raise RunError(status.reason)
        kernels = list(dict.fromkeys(kernel_names(Path(status.plans[-1]).read_bytes())))
    return Trial(status, kernels, [record.getMessage().removeprefix("trial: ") for record in heard.buffer])
