"""TensorRT 10, 11 and RTX, through polygraphy. No other package of ours imports them."""

from typing import Any

import onnx_ir as ir
import torch

from ...options import Profile
from .build import build_plan
from .engine import TrtEngine
from .library import trt


class TensorRT:
    name = "tensorrt"
    half_dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)
    rewrites: tuple[str, ...] = ("constants", "transposed_convolution", "nearest_into_convolution", "linear_upsampling")

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def precision(self, wanted: str) -> str:
        return wanted

    def opset(self, precision: str) -> int:
        """Opset 23 has Attention, for which there is no fused kernel in full fp32."""
        return 23 if hasattr(trt, "IAttention") and precision != "fp32" else 21

    def environment(self) -> dict[str, str]:
        return {trt.__name__: trt.__version__, "gpu": torch.cuda.get_device_name(self._device)}

    def build(
        self, model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Any
    ) -> bytes:
        torch.cuda.empty_cache()  # the builder cannot use what torch has reserved
        with torch.cuda.device(self._device):
            return build_plan(model, precision, profiles, build_args, log)

    def load(self, plan: bytes, kernels: bytes | None, cuda_graph: bool) -> TrtEngine:
        with torch.cuda.device(self._device):
            return TrtEngine(plan, kernels, self._device, cuda_graph)
