from typing import Any, Protocol

import onnx_ir as ir
import torch

from ..options import Profile
from ..target import Target


class Engine(Protocol):
    """Serves one thread at a time."""

    def __call__(self, inputs: dict[str, torch.Tensor], profile: int) -> dict[str, torch.Tensor]:
        """Fresh outputs, in order with torch's current stream."""

    def layer_times(self, inputs: dict[str, torch.Tensor], profile: int) -> list[tuple[str, float]]:
        """Each layer's name and milliseconds in one run. Later calls may be slower."""

    def new_kernels(self) -> bytes | None:
        """What makes the next load faster, if there is more of it than when last asked."""


class Backend(Protocol):
    name: str

    def precision(self, wanted: str) -> str:
        """The precision that it runs when asked for `wanted`."""

    def target(self, precision: str) -> Target: ...

    def environment(self) -> dict[str, str]:
        """The versions and hardware that a plan is tied to."""

    def build(
        self, model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Any
    ) -> bytes: ...

    def load(self, plan: bytes, kernels: bytes | None, cuda_graph: bool) -> Engine: ...
