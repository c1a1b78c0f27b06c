"""Times single layers on the GPU: in an engine of their own, and in a kernel of ours."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import onnx_ir as ir
import torch

from monai_trt.backends.tensorrt.build import build_engine
from monai_trt.backends.tensorrt.steps import load_step
from monai_trt.cache import timings
from monai_trt.errors import BuildError, RunError
from monai_trt.graph.matching import constant, shape_of
from monai_trt.graph.naming import name_nodes
from monai_trt.graph.precision import LOW, Precision, lowered
from monai_trt.graph.rewrites import Rewrites, apply_rewrites
from monai_trt.kernels.nodes import Kernel, can_be_channels_last, kernel_node
from monai_trt.kernels.partition.layout import set_channels_last
from monai_trt.reporting import Log
from monai_trt.runtime.cuda import launch
from monai_trt.runtime.cuda.timing import step_seconds, unit_seconds

_OPSET, _IR_VERSION = 21, 10


@dataclass(frozen=True)
class Stopwatch:
    device: torch.device
    precision: str
    rewrites: Rewrites  # that a layer gets if it stays in TensorRT
    environment: dict[str, str]

    def backend(self, node: ir.Node, batch: int) -> float:
        model = _alone(node, batch, LOW[self.precision])
        apply_rewrites(model, self.rewrites)
        name_nodes(model.graph)
        model = lowered(model, Precision(self.precision))
        for value in filter(can_be_channels_last, (*model.graph.inputs, *model.graph.outputs)):
            set_channels_last(value)
        build = partial(build_engine, model, self.precision, (), {}, Log(None, "timing"))
        return self._seconds(build, shape_of(model.graph.inputs[0]))

    def kernel(self, kernel: Kernel, operands: list[list[int]]) -> float:
        source, result, moments = (
            ir.val(name, LOW[self.precision], ir.Shape(shape))
            for name, shape in zip(("source", "result", "moments"), (*operands, [1, 0]), strict=True)
        )
        node = kernel_node(kernel, [source, None, None, None, None], [result, moments])
        return self._seconds(partial(launch.serialised, node), operands[0])

    def floor(self, operations: float, elements: float) -> float:
        return max(operations * self._units[0], elements * self._units[1])

    def remembered(self, key: object, measure: Callable[[], list[float]]) -> list[float]:
        return timings.remembered([key, list(self.rewrites)], self.environment, measure)

    @cached_property
    def _units(self) -> list[float]:
        return self.remembered("units", partial(unit_seconds, self.device))

    def _seconds(self, build: Callable[[], bytes], shape: list[int]) -> float:
        try:
            return step_seconds(load_step(build(), None, self.device), [tuple(shape)], self.device)
        except (BuildError, RunError):
            return math.inf


def _alone(node: ir.Node, batch: int, dtype: ir.DataType) -> ir.Model:
    """The node between casts, as an export has it."""
    (before, after), wide = (
        ([batch, *shape_of(value)[1:]] for value in (node.inputs[0], node.outputs[0])),
        ir.DataType.FLOAT,
    )
    source, widened = ir.val("source", dtype, ir.Shape(before)), ir.val("widened", wide, ir.Shape(before))
    computed, result = ir.val("computed", wide, ir.Shape(after)), ir.val("result", dtype, ir.Shape(after))
    tensors = filter(None, map(constant, node.inputs[1:]))
    weights = [ir.val(f"weight_{index}", const_value=ir.tensor(tensor.numpy())) for index, tensor in enumerate(tensors)]
    nodes = [
        ir.node("Cast", [source], {"to": int(wide)}, outputs=[widened]),
        ir.node(node.op_type, [widened, *weights], dict(node.attributes), outputs=[computed]),
        ir.node("Cast", [computed], {"to": int(dtype)}, outputs=[result]),
    ]
    graph = ir.Graph([source], [result], nodes=nodes, initializers=weights, opset_imports={"": _OPSET}, name="layer")
    return ir.Model(graph, ir_version=_IR_VERSION)
