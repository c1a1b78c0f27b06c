"""Chooses among the ways to compute a layer, by timing them on the GPU at hand."""

import json
import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Protocol

import onnx_ir as ir

from monai_trt.cache import memos
from monai_trt.graph.matching import constant, shape_of
from monai_trt.graph.sizes import usual_shape
from monai_trt.kernels.nodes import CHUNK, NoCompiler
from monai_trt.options import Shape
from monai_trt.reporting import Log

CUT = 6e-6  # seconds that a step of its own adds to a chain
ENGINE = 0.2 / 10**4  # seconds. An engine adds 0.2 to the first call, which so many calls should repay
LIBRARY_LEAD = 1.05  # that a library needs, since it takes a while to load, and overlaps no other launch
_NEAR = 1.3  # times what the GPU's arithmetic and memory allow, which is as good as kernels get
_NEGLIGIBLE = 12e-6  # seconds, which are not worth a second of compiling


class LayerTimer(Protocol):
    """Times layers in seconds, with infinity for what cannot run here. It caches them, and threads may share it."""

    @property
    def has_own_convolutions(self) -> bool:
        """Whether the backend has other convolutions than cuDNN's, which could be faster."""

    def kernels(self, key: object, make: Callable[[], list[ir.Node]]) -> float:
        """Returns the time of the kernel nodes that `make` gives, run in order. `key` identifies them."""

    def backend(self, node: ir.Node) -> float:
        """Returns the time of an `example` and of any nodes added to its graph, as the backend runs it."""

    def floor(self, operations: float, elements: float) -> float:
        """Returns the least time for so much arithmetic, or for moving so many elements, whichever is longer."""

    @property
    def threads(self) -> Executor:
        """Threads on which the timer's GPU is the current one."""


def example(node: ir.Node) -> ir.Node:
    """Returns a copy of a node in a graph of its own, with the fixed sizes at which it is timed.

    Those are the first that such a layer has had in its class of sizes, so that other scans and networks share times.
    """
    assert node.graph is not None
    values = [*filter(None, node.inputs), node.outputs[0]]
    own = json.dumps(list(map(usual_shape, values))).encode()
    shapes = json.loads(memos.remembered("timings", size_class(node), lambda: own))
    *given, result = (
        ir.val(f"value_{index}", value.dtype, ir.Shape(shape), const_value=constant(value))
        for index, (value, shape) in enumerate(zip(values, shapes, strict=True))
    )
    copy = ir.node(node.op_type, given, node.attributes, outputs=[result], metadata_props={**node.metadata_props})
    inputs, opsets = [value for value in given if value.const_value is None], {"": node.graph.opset_imports[""]}
    ir.Graph(inputs, [result], nodes=[copy], opset_imports=opsets, name="layer")
    return copy


def size_class(node: ir.Node) -> str:
    """Returns a key that layers share if the same way is likely to be fastest for them."""
    return outline(node, lambda value: _class_of(usual_shape(value)) if constant(value) is None else shape_of(value))


def _class_of(shape: Shape) -> list[int]:
    """The octave of its voxels, its channels, each short axis in tiles of 8, and its alignment."""
    batch, channels, *sizes = shape
    voxels, tiles = math.prod(sizes), (min(-(-size // CHUNK), 4) for size in sizes)
    return [(batch * voxels - 1).bit_length(), channels, *tiles, 0 in (channels % CHUNK, voxels % CHUNK)]


def outline(node: ir.Node, sizes_of: Callable[[ir.Value], object] = shape_of) -> str:
    """Returns a key with all that a node's time depends on."""
    operands = [(value.dtype, sizes_of(value)) for value in (*node.inputs, node.outputs[0]) if value]
    return repr([node.op_type, operands, sorted((name, item.value) for name, item in node.attributes.items())])


def is_near(seconds: float, floor: float, negligible: float = 0) -> bool:
    """Whether a time is so near its floor that no further search pays."""
    return seconds <= _NEAR * floor + max(negligible, _NEGLIGIBLE)


def report(failure: Exception, log: Log) -> None:
    """Logs why one way to compute a layer is left out. Only a missing compiler is worth a warning."""
    if isinstance(failure, NoCompiler):
        log.warn_once(f"{failure} Its kernels are left out, so the engine is slower.")
    else:
        log.note_once(f"One way to compute a layer is left out. {failure}")
