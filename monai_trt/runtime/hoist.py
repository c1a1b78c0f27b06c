"""`hoist`: a plan in two stages, of which the first runs once for each value of its inputs."""

import weakref
from typing import Any

import torch

from monai_trt.call.scales import Scales, measure
from monai_trt.model.fingerprint import Fingerprint
from monai_trt.reporting import Log
from monai_trt.runtime.beside import is_capturing
from monai_trt.runtime.engine import Engine
from monai_trt.runtime.packing import RuntimeCaches
from monai_trt.torch_internals import version_of


class StagedEngine:
    def __init__(self, first: Engine, second: Engine, caches: RuntimeCaches, log: Log) -> None:
        self._stages, self._caches, self._log = (first, second), caches, log
        self._seen: list[Any] = []
        self._results: dict[str, torch.Tensor] | None = None
        self._fingerprint = Fingerprint(())
        self._scales: Scales | None = None

    def run(self, leaves: list[Any], inputs: dict[str, torch.Tensor], profile: int) -> dict[str, torch.Tensor]:
        """`leaves` are the hoisted inputs as the caller passed them. The engine does not wait for their check."""
        if self._are_the_same(leaves):
            held, outputs = self._fingerprint.queue(), self(inputs, profile)
            if held():
                return outputs
        self._results = self._scales = None
        tensors = [leaf for leaf in leaves if type(leaf) is not float and self._seen]
        self._fingerprint = Fingerprint(tensor for tensor in tensors if not is_capturing(tensor.device))
        return self(inputs, profile)

    def scales_of(self, hoisted: dict[str, Any]) -> Scales:
        """Of the last run's hoisted inputs. They may be large, so they are measured once."""
        if self._scales is None:
            self._scales = measure(hoisted)
        return self._scales

    def _are_the_same(self, leaves: list[Any]) -> bool:
        """As those of the last call, as far as torch has counted."""
        if any(isinstance(leaf, torch.Tensor) and leaf.is_inference() for leaf in leaves):
            self._log.note_once("A hoisted tensor was made under inference_mode, so it is recomputed on each call.")
            self._seen = []
            return False
        states = [
            leaf.hex() if type(leaf) is float else (version_of(leaf), leaf.data_ptr(), leaf.stride()) for leaf in leaves
        ]
        same = len(self._seen) == len(leaves) and all(
            state == old and (type(leaf) is float or reference() is leaf)
            for leaf, state, (reference, old) in zip(leaves, states, self._seen, strict=True)
        )
        self._seen = [
            (type(leaf) is float or weakref.ref(leaf), state) for leaf, state in zip(leaves, states, strict=True)
        ]
        return same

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

    def new_runtime_cache(self) -> bytes | None:
        return self._caches.renewed([stage.new_runtime_cache() for stage in self._stages])
