"""TensorRT 10, 11 and RTX, through polygraphy. No other package of ours imports them."""

from typing import Any

import onnx_ir as ir
import torch

from ...export.rewrites import GENERAL, REWRITES
from ...options import Profile
from ...target import Target
from ..protocol import Engine
from . import chain
from .build import build_plan
from .device import on_device
from .engine import TrtEngine
from .library import IS_RTX, trt

_HOPPER = 9


class TensorRT:
    name = "tensorrt"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def _is_tuned(self) -> bool:
        """Whether this is the library and the kind of GPU on which the narrower optimisations were measured."""
        return IS_RTX and torch.cuda.get_device_capability(self._device)[0] == _HOPPER

    def precision(self, wanted: str) -> str:
        return wanted

    def target(self, precision: str) -> Target:
        halves = (torch.float16, torch.bfloat16)
        if precision == "fp32":  # it has no fused attention, and is chosen for accuracy, not speed
            return Target(21, ("constants",), halves)
        rewrites = REWRITES if precision != "tf32" and self._is_tuned else GENERAL
        return Target(23 if hasattr(trt, "IAttention") else 21, tuple(rewrites), halves)

    def environment(self) -> dict[str, str]:
        return {trt.__name__: trt.__version__, "gpu": torch.cuda.get_device_name(self._device)}

    def build(
        self, model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Any
    ) -> bytes:
        torch.cuda.empty_cache()  # the builder cannot use what torch has reserved
        with on_device(self._device):
            return chain.build(
                model, profiles, lambda part, ranges: build_plan(part, precision, ranges, build_args, log), log
            )

    def load(self, plan: bytes, kernels: bytes | None, cuda_graph: bool) -> Engine:
        with on_device(self._device):
            if torch.cuda.mem_get_info()[0] < 2 * len(plan) + 2**30:  # TensorRT allocates the weights itself
                torch.cuda.empty_cache()
            return TrtEngine(chain.load_step(plan, kernels, self._device), self._device, cuda_graph)
