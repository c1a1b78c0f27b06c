"""Chooses the convolutions that a tiled kernel runs faster than TensorRT, by timing both on the GPU at hand."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Protocol

import onnx_ir as ir

from monai_trt.graph.matching import has_subgraphs, is_marked, normalisation, private_producer, samples
from monai_trt.kernels.nodes import MOST_SAMPLES, Kernel, NoCompiler
from monai_trt.kernels.tiled.layer import Layer, layer_of
from monai_trt.kernels.tiled.matcher import concatenated, mark
from monai_trt.kernels.tiled.settings import Tile, TiledSettings, compiled, tiles

LEAST_WORK = 10**8  # operations. Below it, timing a layer costs more than any number of calls would gain
_CUT = 8e-6  # seconds that a step of its own adds to a chain
_MARGIN = 0.9  # a kernel must win by more than the noise of timing
_WITHIN_REACH = 1.3  # times what the GPU's arithmetic and memory allow, which no kernel of ours beats


class Stopwatch(Protocol):
    """It gives seconds, or infinity for what cannot run here."""

    def backend(self, node: ir.Node, batch: int) -> float:
        """Of the node alone, as the backend runs it."""

    def kernel(self, kernel: Kernel, operands: list[list[int]]) -> float:
        """`operands` are the shapes of its source and result."""

    def floor(self, operations: float, elements: float) -> float:
        """Of so much arithmetic, or of reading or writing so many elements, whichever takes longer."""

    def remembered(self, key: object, measure: Callable[[], list[float]]) -> list[float]:
        """What `measure` gave for this key on this kind of GPU, in any process."""


class _Timing(NamedTuple):
    seconds: float
    tile: Tile


def choose(model: ir.Model, dtype: ir.DataType, stopwatch: Stopwatch) -> int:
    """Marks nodes of the fp32 graph, which will run in `dtype`."""
    chosen = 0
    for node in () if has_subgraphs(model.graph) else model.graph:
        if is_marked(node) or (layer := layer_of(node)) is None:
            continue
        geometry, batch = layer.geometry, samples(layer.source)
        if batch > MOST_SAMPLES or batch * geometry.operations < LEAST_WORK:
            continue
        key = geometry, batch, dtype.name
        (theirs,) = stopwatch.remembered(("backend", *key), partial(_backend, stopwatch, node, batch))
        to_beat = _MARGIN * (theirs + stopwatch.floor(0, batch * _spared_elements(node, layer))) - _CUT
        if to_beat < _WITHIN_REACH * stopwatch.floor(batch * geometry.operations, batch * sum(geometry.elements)):
            continue
        try:
            ours = stopwatch.remembered(("tiled", *key), partial(_kernels, stopwatch, layer, batch, dtype))
        except NoCompiler:
            break
        if (best := min(map(_Timing, ours, tiles(geometry)))).seconds < to_beat:
            mark(node, best.tile)
            chosen += 1
    return chosen


def _backend(stopwatch: Stopwatch, node: ir.Node, batch: int) -> list[float]:
    return [stopwatch.backend(node, batch)]


def _kernels(stopwatch: Stopwatch, layer: Layer, batch: int, dtype: ir.DataType) -> list[float]:
    geometry = layer.geometry
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        kernels = list(threads.map(lambda tile: compiled(TiledSettings(dtype, geometry, tile), layer), tiles(geometry)))
    operands = [[batch, geometry.inputs, *geometry.source], [batch, geometry.outputs, *geometry.result]]
    return [stopwatch.kernel(kernel, operands) for kernel in kernels]


def _spared_elements(node: ir.Node, layer: Layer) -> int:
    """What need not be read and written in passes of their own, since the kernel takes those in."""
    source, result = layer.geometry.elements
    is_normed = any(map(normalisation, node.outputs[0].consumers()))
    follows_norm = math.prod(layer.geometry.kernel) == 1 and normalisation(private_producer(layer.source))
    takes_in = not layer.geometry.is_depthwise and bool(concatenated(layer.source) or follows_norm)
    return is_normed * result + takes_in * 2 * source
