"""A plan is one engine of TensorRT's, or a chain of engines and kernels."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial

import onnx_ir as ir
import torch

from monai_trt.backends.tensorrt.context import Context, RuntimeCache
from monai_trt.backends.tensorrt.library import IS_RTX
from monai_trt.backends.tensorrt.workarounds import for_tensorrt
from monai_trt.graph.partition import Part
from monai_trt.graph.sizes import profiles_of_part
from monai_trt.kernels.partition.cutting import cut_at_kernels
from monai_trt.kernels.partition.layout import drop_outer_transposes
from monai_trt.options import Profile
from monai_trt.reporting import Log
from monai_trt.runtime.cuda import attention, chain, cublas, cudnn, launch, operator, view
from monai_trt.runtime.cuda.step import Step

BuildEngine = Callable[[ir.Model, tuple[Profile, ...]], bytes]
Map = Callable[..., Iterable[Step]]

# The step of each `Operator`, by its function.
_OPERATORS: dict[str, type[operator.OperatorStep]] = {
    "cublas": cublas.CublasLinear,
    "cudnn": cudnn.CudnnConvolution,
    "fused_attention": attention.FusedAttention,
}


def build_steps(
    model: ir.Model,
    fused: ir.Model | None,
    profiles: tuple[Profile, ...],
    build_engine: BuildEngine,
    threads: Executor,
    log: Log,
) -> bytes:
    """Returns the plan of `model`, which is a chain if `fused`, its copy with kernel nodes, is given."""
    if fused is None:
        return build_engine(for_tensorrt(model), profiles)
    fused = for_tensorrt(fused)
    channels_last = drop_outer_transposes(fused)
    links = cut_at_kernels(fused)
    try:
        ranges = {link: profiles_of_part(link, model, profiles) for link in links if isinstance(link, ir.Model)}
    except ValueError as error:
        log.info(f"All layers stay in TensorRT, which is slower: {error}.")
        return build_engine(for_tensorrt(model), profiles)

    def step(link: Part) -> bytes:
        return build_engine(link, ranges[link]) if isinstance(link, ir.Model) else launch.serialised(link)

    # Classic TensorRT times its tactics as it builds, so it builds one engine at a time.
    jobs = {link: threads.submit(step, link) for link in links if IS_RTX or isinstance(link, ir.Node)}
    log.results("Building steps", list(jobs.values()))
    steps = [jobs[link].result() if link in jobs else step(link) for link in links]
    return chain.serialised([str(value.name) for value in model.graph.outputs], steps, channels_last)


def load_step(data: bytes, runtime_cache: RuntimeCache, device: torch.device, each: Map = map) -> Step:
    """Loads a plan of any kind as one step. `each` maps over the steps of a chain, perhaps on threads."""
    if data.startswith(chain.MAGIC):
        return chain.loaded(data, partial(each, lambda step: load_step(step, runtime_cache, device)))
    if data.startswith(launch.VIEW_MAGIC):
        return view.ViewStep(data)
    if data.startswith(launch.OPERATOR_MAGIC):
        return _OPERATORS[operator.function_of(data)](data, device)
    return launch.Launch(data, device) if data.startswith(launch.MAGIC) else Context(data, runtime_cache)
