"""Times single layers on the GPU: in an engine of their own, and in kernels of ours."""

import json
import math
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial

import onnx_ir as ir
import torch

from monai_trt.backends.tensorrt.build import build_engine
from monai_trt.backends.tensorrt.context import RuntimeCache
from monai_trt.backends.tensorrt.library import IS_RTX
from monai_trt.backends.tensorrt.steps import load_step
from monai_trt.backends.tensorrt.workarounds import for_tensorrt
from monai_trt.cache import memos
from monai_trt.errors import BuildError, RunError
from monai_trt.graph.matching import is_a, shape_of
from monai_trt.kernels.choice import outline, report
from monai_trt.kernels.nodes import can_be_channels_last
from monai_trt.kernels.partition.layout import set_channels_last
from monai_trt.process.exclusive import exclusive
from monai_trt.reporting import Log
from monai_trt.runtime.cuda import chain, launch
from monai_trt.runtime.cuda.device import on_device
from monai_trt.runtime.cuda.timing import step_seconds, unit_seconds

_IR_VERSION = 10


@dataclass(frozen=True)
class GpuLayerTimer:
    """The `LayerTimer` of one GPU. Its times are cached by layer, GPU and versions, and failures are not."""

    device: torch.device
    precision: str
    environment: dict[str, str]
    threads: Executor
    log: Log
    has_own_convolutions: bool = not IS_RTX
    _failed: set[str] = field(default_factory=set)  # in this build only, since a failure may pass
    _turn: threading.RLock = field(default_factory=threading.RLock)

    def kernels(self, key: object, make: Callable[[], list[ir.Node]]) -> float:
        def measure() -> float:
            nodes = make()
            plan = chain.serialised([str(nodes[-1].outputs[0].name)], list(map(launch.serialised, nodes)))
            return self._seconds(lambda: plan, [value for node in nodes for value in filter(None, node.inputs)])

        return self._remembered(key, measure)

    def backend(self, node: ir.Node) -> float:
        def measure() -> float:
            model = alone(node)
            build = partial(build_engine, model, self.precision, (), {}, Log(None, "timing"))
            return self._seconds(build, list(model.graph.inputs))

        return self._remembered(("backend", *map(outline, node.graph or ())), measure)

    def floor(self, operations: float, elements: float) -> float:
        return max(operations * self._units[0], elements * self._units[1])

    @cached_property
    def _units(self) -> list[float]:
        with self._alone(), on_device(self.device):
            return self._times("units", partial(unit_seconds, self.device))

    def _alone(self) -> AbstractContextManager[object]:
        """Another build's trace would delay our launches. With classic TensorRT, this build has kept its turn."""
        return exclusive() if IS_RTX else self._turn

    def _remembered(self, key: object, measure: Callable[[], float]) -> float:
        """Returns the cached time or measures it. A failure gives infinity, and is not cached."""
        if repr(key) in self._failed:
            return math.inf
        try:
            return self._times(key, lambda: [measure()])[0]
        except torch.OutOfMemoryError:  # then the likeliest way is taken
            return 0
        except (BuildError, RunError) as error:
            report(error, self.log)
            self._failed.add(repr(key))
            return math.inf

    def _times(self, key: object, measure: Callable[[], list[float]]) -> list[float]:
        return json.loads(memos.remembered("timings", [key, self.environment], lambda: json.dumps(measure()).encode()))

    def _seconds(self, build: Callable[[], bytes], inputs: list[ir.Value]) -> float:
        shapes = {str(value.name): tuple(shape_of(value)) for value in inputs}
        with nullcontext() if IS_RTX else self._turn:  # classic TensorRT times its tactics as it builds
            step = load_step(build(), RuntimeCache(None), self.device)
        with self._alone(), on_device(self.device):
            return step_seconds(step, [shapes[name] for name in step.inputs], self.device)


def alone(node: ir.Node) -> ir.Model:
    """Returns the model of an `example`, with its images laid out as they cross a cut."""
    assert node.graph is not None
    for value in (*filter(None, node.inputs), *node.outputs):
        if value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy(), name=value.name)
            node.graph.register_initializer(value)
        elif is_a(node, "Conv", "ConvTranspose") and can_be_channels_last(value):
            set_channels_last(value)
    return for_tensorrt(ir.Model(node.graph, ir_version=_IR_VERSION).clone())
