"""A backend builds a plan from an ONNX model, and loads a plan as a callable on named tensors."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import onnx_ir as ir
import torch

from monai_trt.errors import BuildError, NeedsPyTorch
from monai_trt.options import Profile
from monai_trt.plan.target import Target
from monai_trt.reporting import Log
from monai_trt.runtime.engine import Engine

__all__ = ["INSTALL_TENSORRT", "Backend", "choose_backend"]

INSTALL_TENSORRT = (
    "Run `pip install tensorrt` (tensorrt-cu12 for CUDA 12), or `pip install 'tensorrt-rtx<1.7'` for TensorRT-RTX."
)


class Backend(Protocol):
    """A library that builds and loads plans."""

    name: str

    def precision(self, wanted: str) -> str:
        """Returns the precision that runs when `wanted` is asked for. Raises BuildError if there is none."""

    def target(self, precision: str) -> Target:
        """Returns what a graph in this precision must look like."""

    def environment(self) -> dict[str, str]:
        """Returns the versions and hardware that a plan is tied to."""

    def preparing(self, precision: str | None, elements: int) -> AbstractContextManager[object]:
        """A context that may start slow work ahead: a comparison on so many elements, and a build in `precision`."""

    def build(
        self, model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Log
    ) -> bytes:
        """Returns the plan for a model that is lowered to `precision`. Raises BuildError if it is refused."""

    def load(self, plan: bytes, runtime_cache: bytes | None, cuda_graph: bool) -> Engine:
        """Returns the engine of a plan. Raises BuildError or RunError if it does not load here."""


def choose_backend(name: str, device: torch.device, kernels: str = "auto") -> Backend:
    """Returns the backend for a device, given the options `backend` and `kernels`.

    If TensorRT cannot be used, it raises NeedsPyTorch for "auto", and else BuildError.
    """
    fitting = "tensorrt" if device.type == "cuda" else "onnxruntime"
    if name not in ("auto", fitting):
        needed = "CUDA" if name == "tensorrt" else "CPU"
        raise BuildError(
            f"backend={name!r} needs {needed} tensors, but these are on {device}. Move them, or use backend='auto'."
        )
    if fitting == "onnxruntime":
        from monai_trt.backends.onnxruntime import OnnxRuntime

        return OnnxRuntime()
    refusal = NeedsPyTorch if name == "auto" else BuildError
    try:
        from monai_trt.backends.tensorrt import TensorRT

        backend = TensorRT(device, kernels)
        backend.require_usable()
    except (ImportError, OSError) as error:
        raise refusal(f"TensorRT cannot be used ({error}). {INSTALL_TENSORRT}") from error
    except BuildError as error:
        raise refusal(f"TensorRT cannot be used. {error}") from error
    return backend
