"""TensorRT 10, 11 and RTX, through polygraphy. No other package of ours imports them."""

from contextlib import suppress
from typing import Any

import onnx_ir as ir
import torch

from monai_trt.backends.tensorrt.build import build_engine
from monai_trt.backends.tensorrt.library import IS_RTX, trt
from monai_trt.backends.tensorrt.steps import build_steps, load_step
from monai_trt.backends.tensorrt.stopwatch import Stopwatch
from monai_trt.graph.matching import is_marked
from monai_trt.graph.precision import LOW
from monai_trt.graph.rewrites import FOR_FP32, FOR_HOPPER, GENERAL, Rewrites
from monai_trt.kernels.partition import HOPPER_KERNELS, PORTABLE_KERNELS
from monai_trt.kernels.tiled.choice import choose
from monai_trt.kernels.triton_compiler import architecture
from monai_trt.options import Profile
from monai_trt.plan.target import Target
from monai_trt.reporting import Log
from monai_trt.runtime.cuda.device import on_device
from monai_trt.runtime.cuda.engine import CudaEngine
from monai_trt.runtime.engine import Engine

_AMPERE, _HOPPER = 80, 90


class TensorRT:
    name = "tensorrt"

    def __init__(self, device: torch.device, kernels: str = "auto") -> None:
        self._device, self._kernels = device, kernels

    @property
    def _architecture(self) -> int:
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            return architecture()

    @property
    def _is_tuned(self) -> bool:
        """Whether this is the library and the kind of GPU on which the narrower optimisations were measured."""
        return IS_RTX and self._kernels != "portable" and self._architecture == _HOPPER

    def precision(self, wanted: str) -> str:
        return wanted

    def target(self, precision: str) -> Target:
        halves = (torch.float16, torch.bfloat16)
        if precision == "fp32":  # it has no fused attention, and is chosen for accuracy, not speed
            return Target(21, FOR_FP32, halves)
        rewrites = GENERAL if precision == "tf32" else {**GENERAL, **self._in_half(precision)}
        return Target(23 if hasattr(trt, "IAttention") else 21, rewrites, halves)

    def _in_half(self, precision: str) -> Rewrites:
        """Layers are marked for our kernels, and the rest are fitted to TensorRT's."""
        fitting, kernels = (FOR_HOPPER, HOPPER_KERNELS) if self._is_tuned else ({}, PORTABLE_KERNELS)
        if self._kernels == "none" or self._architecture < _AMPERE:
            return fitting

        def by_timing(model: ir.Model) -> int:
            if self._device.type != "cuda":  # a plan can be built without a GPU, but nothing can be timed
                return 0
            with on_device(self._device), suppress(torch.OutOfMemoryError):
                choose(model, LOW[precision], Stopwatch(self._device, precision, fitting, self.environment()))
            return sum(map(is_marked, model.graph))

        return {**kernels, "timed_kernels": by_timing, **fitting}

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
