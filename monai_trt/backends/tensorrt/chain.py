"""A plan that is several engines with attention kernels between them."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from ...errors import BuildError
from ..packing import Kernels, pack, unpack
from .cutting import BLOCK, Attention, Link
from .device import on_device
from .engine import TrtEngine

MAGIC = b"monai-trt chain\n"

Tensors = dict[str, torch.Tensor]


def is_available(log: Any) -> bool:
    try:
        _kernel(torch.device("cuda"))
    except BuildError as error:
        log.info(f"{error} Attention stays in TensorRT, which is slower.")
        return False
    return True


def _kernel(device: torch.device) -> Callable[..., torch.Tensor]:
    """Triton may be missing, or lack the C compiler that it needs."""
    try:
        from .attention import attend

        trial = torch.zeros(1, 1, BLOCK, 32, dtype=torch.float16, device=device)
        attend(trial, trial, trial.bfloat16(), 1.0)
    except Exception as error:
        raise BuildError(f"Triton cannot be used ({type(error).__name__}: {error}).") from error
    return attend


def build(links: list[Link], build_plan: Callable[[ir.Model], bytes]) -> bytes:
    """A list of the steps comes first, with null for an engine, and then the engines' plans."""
    steps = [asdict(link) if isinstance(link, Attention) else None for link in links]
    plans = [build_plan(link) for link in links if isinstance(link, ir.Model)]
    return MAGIC + pack([json.dumps(steps).encode(), *plans])


class Chain:
    """It uses no CUDA graph, which would gain nothing on work of this size."""

    def __init__(self, plan: bytes, kernels: bytes | None, device: torch.device) -> None:
        self._device, self._attend = device, _kernel(device)
        steps, *plans = unpack(plan[len(MAGIC) :])
        self._kernels = Kernels(kernels, len(plans))
        self._engines = [TrtEngine(*pair, device, False) for pair in zip(plans, self._kernels.parts, strict=True)]
        engines = iter(self._engines)
        self._steps = [Attention(**step) if step else next(engines) for step in json.loads(steps)]
        self._last_reader = {name: step for step in self._steps for name in step.inputs}

    def __call__(self, inputs: Tensors, profile: int) -> Tensors:
        return self._walk(inputs, self._run)

    def layer_times(self, inputs: Tensors, profile: int) -> list[tuple[str, float]]:
        times: list[tuple[str, float]] = []
        self._walk(inputs, partial(self._time, times))
        return times

    def new_kernels(self) -> bytes | None:
        return self._kernels.renewed(self._engines)

    def _walk(self, inputs: Tensors, run: Callable[[TrtEngine | Attention, Tensors], Tensors]) -> Tensors:
        """Each value is freed after its last reader, which leaves the outputs."""
        values = dict(inputs)
        with on_device(self._device):
            for step in self._steps:
                values |= run(step, values)
                for name in step.inputs:
                    if self._last_reader[name] is step:
                        del values[name]
        return {name: value for name, value in values.items() if name not in inputs}

    def _run(self, step: TrtEngine | Attention, values: Tensors) -> Tensors:
        if isinstance(step, Attention):
            return {step.output: self._attend(*(values[name] for name in step.inputs), step.scale)}
        return step(values, 0)

    def _time(self, times: list[tuple[str, float]], step: TrtEngine | Attention, values: Tensors) -> Tensors:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        results = self._run(step, values)
        end.record()
        end.synchronize()
        times += (
            [(step.output, start.elapsed_time(end))] if isinstance(step, Attention) else step.layer_times(values, 0)
        )
        return results
