"""TensorRT 10, 11 and RTX, through polygraphy. No other package of ours imports them."""

from typing import Any

import onnx_ir as ir
import torch

from ...export.rewrites import REWRITES
from ...options import Profile
from ...target import Target
from .build import build_plan
from .device import on_device
from .engine import TrtEngine
from .library import trt


class TensorRT:
    name = "tensorrt"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def precision(self, wanted: str) -> str:
        return wanted

    @staticmethod
    def target(precision: str) -> Target:
        halves = (torch.float16, torch.bfloat16)
        if precision == "fp32":  # it has no fused attention, and is chosen for accuracy, not speed
            return Target(21, ("constants",), halves)
        return Target(23 if hasattr(trt, "IAttention") else 21, tuple(REWRITES), halves)

    def environment(self) -> dict[str, str]:
        return {trt.__name__: trt.__version__, "gpu": torch.cuda.get_device_name(self._device)}

    def build(
        self, model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Any
    ) -> bytes:
        torch.cuda.empty_cache()  # the builder cannot use what torch has reserved
        with on_device(self._device):
            return build_plan(model, precision, profiles, build_args, log)

    def load(self, plan: bytes, kernels: bytes | None, cuda_graph: bool) -> TrtEngine:
        with on_device(self._device):
            return TrtEngine(plan, kernels, self._device, cuda_graph)
