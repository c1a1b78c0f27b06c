"""TensorRT 10, 11 and RTX, through polygraphy. No other package of ours imports them."""

from typing import Any

import onnx_ir as ir
import torch

from monai_trt.backends.tensorrt.build import build_engine
from monai_trt.backends.tensorrt.library import IS_RTX, trt
from monai_trt.backends.tensorrt.steps import build_steps, load_step
from monai_trt.graph.rewrites import FOR_FP32, FOR_HOPPER, GENERAL
from monai_trt.kernels.partition import FOR_KERNELS
from monai_trt.options import Profile
from monai_trt.plan.target import Target
from monai_trt.reporting import Log
from monai_trt.runtime.cuda.device import on_device
from monai_trt.runtime.cuda.engine import CudaEngine
from monai_trt.runtime.engine import Engine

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
            return Target(21, FOR_FP32, halves)
        rewrites = {**GENERAL, **FOR_KERNELS, **FOR_HOPPER} if precision != "tf32" and self._is_tuned else GENERAL
        return Target(23 if hasattr(trt, "IAttention") else 21, rewrites, halves)

    def environment(self) -> dict[str, str]:
        return {trt.__name__: trt.__version__, "gpu": torch.cuda.get_device_name(self._device)}

    def build(
        self, model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Log
    ) -> bytes:
        torch.cuda.empty_cache()  # the builder cannot use what torch has reserved
        with on_device(self._device):
            return build_steps(
                model, profiles, lambda part, ranges: build_engine(part, precision, ranges, build_args, log), log
            )

    def load(self, plan: bytes, runtime_cache: bytes | None, cuda_graph: bool) -> Engine:
        with on_device(self._device):
            if torch.cuda.mem_get_info()[0] < 2 * len(plan) + 2**30:  # TensorRT allocates the weights itself
                torch.cuda.empty_cache()
            return CudaEngine(load_step(plan, runtime_cache, self._device), self._device, cuda_graph)
