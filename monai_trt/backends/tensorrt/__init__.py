"""TensorRT 10, 11 and RTX, through polygraphy. No other package of ours imports them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import onnx_ir as ir
import torch

from monai_trt.backends.tensorrt.build import build_engine, building, workers
from monai_trt.backends.tensorrt.context import RuntimeCache
from monai_trt.backends.tensorrt.library import IS_RTX, release_of, require_start, trt
from monai_trt.backends.tensorrt.limits import lacks
from monai_trt.backends.tensorrt.steps import build_steps, load_step
from monai_trt.backends.tensorrt.timer import GpuLayerTimer
from monai_trt.errors import BuildError
from monai_trt.graph.precision import LOW
from monai_trt.graph.rewrites import FOR_FP32, GENERAL, WITHOUT_KERNELS
from monai_trt.kernels import gpu, nvrtc, partition, triton_compiler, triton_pool
from monai_trt.kernels.nodes import NoCompiler
from monai_trt.options import Profile
from monai_trt.plan.target import SAFE_OPSET, Target
from monai_trt.process.exclusive import released
from monai_trt.reporting import Log
from monai_trt.runtime.cuda.device import has_driver_bindings, on_device
from monai_trt.runtime.cuda.engine import CudaEngine
from monai_trt.runtime.cuda.graphs.exclusion import no_capture
from monai_trt.runtime.engine import Engine

_FOR_RTX = (86, 89, 120, 121, gpu.HOPPER)  # those that NVIDIA lists in full, and one that we have run
_LEAST_FOR_A_HEAD_START = 2**15  # elements of the inputs


class TensorRT:
    """The `Backend` for one GPU."""

    name = "tensorrt"

    def __init__(self, device: torch.device, kernels: str = "auto") -> None:
        self._device, self._kernels = device, kernels

    def require_usable(self) -> None:
        """Raises BuildError if the installed TensorRT cannot run on this GPU."""
        if (architecture := self._architecture()) < gpu.TURING:
            raise BuildError(
                f"TensorRT needs compute capability 7.5 or more, and this GPU has {architecture / 10}. Use a newer one."
            )
        if IS_RTX and architecture == gpu.TURING:
            raise BuildError(
                "On a T4 or RTX 20, TensorRT-RTX has no 3D convolution, and its fp32 products can give zeros. "
                "Run `pip install tensorrt` for classic TensorRT, which has both."
            )
        with on_device(self._device):
            require_start(trt.Runtime)

    def precision(self, wanted: str) -> str:
        if wanted == "bf16" and self._architecture() < gpu.AMPERE:
            raise BuildError("This GPU has no bf16, which came with Ampere. Set precision='fp16' or 'fp32'.")
        return wanted

    def target(self, precision: str) -> Target:
        halves = (torch.float16, torch.bfloat16) if self._architecture() >= gpu.AMPERE else (torch.float16,)
        if precision == "fp32":  # it has no fused attention, and is chosen for accuracy, not speed
            return Target(SAFE_OPSET, FOR_FP32, halves, lacks, chains_counts=False)
        has_kernels = self._wants_kernels(precision) and not _why_no_kernels()
        rewrites = {**GENERAL, **({"own_kernels": partition.mark} if has_kernels else WITHOUT_KERNELS)}
        # Classic TensorRT 10.14 takes only one Attention node, and no RMSNormalization.
        has_opset_23 = hasattr(trt, "IAttention") and (IS_RTX or release_of(trt) >= (10, 15))
        return Target(23 if has_opset_23 else SAFE_OPSET, rewrites, halves, lacks, chains_counts=False)

    def _wants_kernels(self, precision: str) -> bool:
        return precision in LOW and self._kernels != "none" and self._architecture() >= gpu.AMPERE

    def _architecture(self) -> int:
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            return gpu.architecture()

    def environment(self) -> dict[str, str]:
        return {
            trt.__name__: trt.__version__,
            "gpu": torch.cuda.get_device_name(self._device),
            "triton": triton_compiler.version(),
            "cuda-bindings": "installed" if has_driver_bindings() else "not installed",
        }

    @contextmanager
    def preparing(self, precision: str | None, elements: int) -> Iterator[None]:
        with triton_pool.workers.open(), workers(self._device) as threads:
            if elements >= _LEAST_FOR_A_HEAD_START and self._device.type == "cuda":
                threads.submit(_load_libraries, self._device)
                if precision and self._wants_kernels(precision):
                    triton_pool.workers.start()
            yield

    def build(
        self, model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Log
    ) -> bytes:
        if IS_RTX and self._architecture() not in _FOR_RTX:
            log.warn_once(
                "NVIDIA does not list this GPU for TensorRT-RTX. If the build fails, run `pip install tensorrt`."
            )
        if self._wants_kernels(precision) and (cause := _why_no_kernels()):
            log.warn_once(f"{cause} TensorRT runs every layer, which is slower.")
        torch.cuda.empty_cache()  # the builder cannot use what torch has reserved
        on_hopper = self._kernels == "auto" and self._architecture() == gpu.HOPPER
        build = partial(build_engine, precision=precision, build_args=build_args, log=log)
        beside_others = released() if IS_RTX else nullcontext()  # classic TensorRT times its tactics as it builds
        with (
            on_device(self._device),
            building(),
            beside_others,
            triton_pool.workers.open(),
            workers(self._device) as threads,
        ):
            timer = GpuLayerTimer(self._device, precision, self.environment(), threads, log)
            fused = partition.with_kernels(model, profiles, on_hopper, timer, log)
            torch.cuda.empty_cache()
            return build_steps(model, fused, profiles, lambda part, ranges: build(part, profiles=ranges), threads, log)

    @released()
    def load(self, plan: bytes, runtime_cache: bytes | None, cuda_graph: bool) -> Engine:
        with on_device(self._device), workers(self._device) as threads:
            if torch.cuda.mem_get_info()[0] < 2 * len(plan) + 2**30:  # TensorRT allocates the weights itself
                torch.cuda.empty_cache()
            kernels = RuntimeCache(runtime_cache)
            step = load_step(plan, kernels, self._device, threads.map)
            return CudaEngine(step, kernels.if_grown, self._device, cuda_graph)


@cache
def _load_libraries(device: torch.device) -> None:
    """The comparison with PyTorch would wait a second or two for cuDNN, cuBLAS and torch's own code."""
    with no_capture(), torch.cuda.stream(torch.cuda.Stream(device)):
        for dtype in (torch.float16, torch.float32):
            image = torch.ones(8, 8, 4, 4, 4, dtype=dtype, device=device)
            torch.conv3d(image, image) @ torch.nn.functional.instance_norm(image)[:, :, :1, :1]
        image.nan_to_num().abs().max().double().square().sum()


def _why_no_kernels() -> str | None:
    """Returns why our kernels cannot be compiled. Layers that were marked for one would then all run in fp32."""
    try:
        nvrtc.version()
    except NoCompiler as error:
        return f"{error} Run `pip install cuda-bindings nvidia-cuda-nvrtc`."
    return None
