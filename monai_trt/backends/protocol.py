"""The two operations of a backend, and what the builder must know of it."""

from typing import Any, Protocol

import onnx_ir as ir

from monai_trt.options import Profile
from monai_trt.plan.target import Target
from monai_trt.reporting import Log
from monai_trt.runtime.engine import Engine


class Backend(Protocol):
    name: str

    def precision(self, wanted: str) -> str:
        """The precision that it runs when asked for `wanted`."""

    def target(self, precision: str) -> Target: ...

    def environment(self) -> dict[str, str]:
        """The versions and hardware that a plan is tied to."""

    def build(
        self, model: ir.Model, precision: str, profiles: tuple[Profile, ...], build_args: dict[str, Any], log: Log
    ) -> bytes: ...

    def load(self, plan: bytes, runtime_cache: bytes | None, cuda_graph: bool) -> Engine: ...
