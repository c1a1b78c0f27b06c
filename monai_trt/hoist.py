"""`hoist`: a plan in two stages, of which the first runs once for each value of its inputs."""

import weakref
from typing import Any

import onnx_ir as ir
import torch

from .backends import Backend, Engine
from .backends.packing import Kernels, unpack
from .backends.sizes import profiles_of_part
from .export import split_stages
from .log import Log
from .options import Profile
from .plan import Plan


def stages(
    model: ir.Model, hoisted: list[str], profiles: tuple[Profile, ...], log: Log
) -> list[tuple[ir.Model, tuple[Profile, ...]]]:
    """The graphs to build, with their profiles: two, or the model alone if nothing is hoisted."""
    try:
        if hoisted and (split := split_stages(model, hoisted)):
            return [(stage, profiles_of_part(stage, model, profiles)) for stage in split]
        problem = "no work depends on them alone"
    except ValueError as error:
        problem = str(error)
    if hoisted:
        log.info(f"{', '.join(hoisted)} not hoisted: {problem}.")
    return [(model, profiles)]


class StagedEngine:
    def __init__(self, first: Engine, second: Engine, kernels: Kernels, log: Log) -> None:
        self._stages, self._kernels, self._log = (first, second), kernels, log
        self._seen: list[Any] = []
        self._results: dict[str, torch.Tensor] | None = None

    def notice(self, leaves: list[Any]) -> None:
        """Takes the hoisted inputs as the caller passed them, and drops the first stage's results if they changed."""
        if any(isinstance(leaf, torch.Tensor) and leaf.is_inference() for leaf in leaves):
            self._log.note_once("A hoisted tensor was made under inference_mode, so it is recomputed on each call.")
            self._seen, self._results = [], None
            return
        states = [
            leaf.hex() if type(leaf) is float else (leaf._version, leaf.data_ptr(), leaf.stride()) for leaf in leaves
        ]
        same = len(self._seen) == len(leaves) and all(
            state == old and (type(leaf) is float or reference() is leaf)
            for leaf, state, (reference, old) in zip(leaves, states, self._seen, strict=True)
        )
        if not same:
            self._results = None
            self._seen = [
                (type(leaf) is float or weakref.ref(leaf), state) for leaf, state in zip(leaves, states, strict=True)
            ]

    def __call__(self, inputs: dict[str, torch.Tensor], profile: int) -> dict[str, torch.Tensor]:
        first, second = self._stages
        on_gpu = next(iter(inputs.values())).is_cuda
        if on_gpu and torch.cuda.is_current_stream_capturing():  # the caller's graph must hold all the work
            return second(inputs | first(inputs, profile), profile)
        if self._results is None:
            self._results = first(inputs, profile)
        for result in self._results.values() if on_gpu else ():
            result.record_stream(torch.cuda.current_stream(result.device))
        return second(inputs | self._results, profile)

    def layer_times(self, inputs: dict[str, torch.Tensor], profile: int) -> list[tuple[str, float]]:
        first, second = self._stages
        return second.layer_times(inputs | first(inputs, profile), profile)

    def new_kernels(self) -> bytes | None:
        return self._kernels.renewed([stage.new_kernels() for stage in self._stages])


def load_engine(backend: Backend, plan: Plan, data: bytes, kernels: bytes | None, cuda_graph: bool, log: Log) -> Engine:
    if not plan.hoisted:
        return backend.load(data, kernels, cuda_graph)
    (first, second), cached = unpack(data), Kernels(kernels, 2)
    engines = backend.load(first, cached.parts[0], False), backend.load(second, cached.parts[1], cuda_graph)
    return StagedEngine(*engines, cached, log)
