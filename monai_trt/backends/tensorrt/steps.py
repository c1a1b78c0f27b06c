"""A plan is one engine of TensorRT's, or a chain of engines and kernels."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir
import torch

from monai_trt.backends.tensorrt.context import Context
from monai_trt.graph.sizes import profiles_of_part
from monai_trt.kernels.partition import with_kernels
from monai_trt.kernels.partition.cutting import cut_at_kernels
from monai_trt.options import Profile
from monai_trt.reporting import Log
from monai_trt.runtime.cuda import chain, launch
from monai_trt.runtime.cuda.step import Step

BuildEngine = Callable[[ir.Model, tuple[Profile, ...]], bytes]


def build_steps(model: ir.Model, profiles: tuple[Profile, ...], build_engine: BuildEngine, log: Log) -> bytes:
    if (fused := with_kernels(model, log)) is None:
        return build_engine(model, profiles)
    links = cut_at_kernels(fused)
    try:
        ranges = {link: profiles_of_part(link, model, profiles) for link in links if isinstance(link, ir.Model)}
    except ValueError as error:
        log.info(f"All layers stay in TensorRT, which is slower: {error}.")
        return build_engine(model, profiles)
    steps = [
        build_engine(link, ranges[link]) if isinstance(link, ir.Model) else launch.serialised(link) for link in links
    ]
    return chain.serialised([str(value.name) for value in model.graph.outputs], steps)


def load_step(data: bytes, runtime_cache: bytes | None, device: torch.device) -> Step:
    if data.startswith(chain.MAGIC):
        return chain.Chain(data, runtime_cache, partial(load_step, device=device))
    return launch.Launch(data, device) if data.startswith(launch.MAGIC) else Context(data, runtime_cache)
