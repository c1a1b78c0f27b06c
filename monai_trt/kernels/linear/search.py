"""Times the ways to compute linear layers: our kernel with each tile, cuBLAS and the backend."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import onnx_ir as ir

from monai_trt.graph.matching import KERNEL_MARK, shape_of
from monai_trt.kernels.choice import CUT, LIBRARY_LEAD, LayerTimer, example, is_near, size_class
from monai_trt.kernels.linear import settings
from monai_trt.kernels.linear.layer import GELU, Linear
from monai_trt.kernels.linear.pipelined import Pipelined
from monai_trt.kernels.linear.settings import EPILOGUE, Variant
from monai_trt.kernels.nodes import Kernel, Operator, kernel_node


class Way(NamedTuple):
    """The fastest of our ways, which is cuBLAS if the tile is EPILOGUE, and the seconds it gains on the backend."""

    tile: Variant
    gain: float


def fastest_ways(layers: Iterable[Linear], on_hopper: bool, timer: LayerTimer) -> list[Way]:
    """Returns a way for each layer, whose gain is not above zero if none runs. Equal layers share one search."""
    kinds = [(_kind(layer), layer) for layer in layers]
    started = {kind: _Race(layer, on_hopper, timer) for kind, layer in dict(kinds).items()}
    ways = {kind: race.winner() for kind, race in started.items()}
    return [ways[kind] for kind, _ in kinds]


def _kind(layer: Linear) -> tuple[Any, ...]:
    return layer.tokens, layer.inputs, layer.columns, _fusion(layer), _has_gelu(layer), layer.is_summed_in_a_norm


def _fusion(layer: Linear) -> tuple[Any, ...]:
    return layer.activation.name, len(layer.products), layer.sum is not None


def _has_gelu(layer: Linear) -> bool:
    """The backend's exact GELU takes far longer than a pass over memory, so it is timed with the product."""
    return layer.activation == GELU and len(layer.products) == 1


class _Race:
    def __init__(self, layer: Linear, on_hopper: bool, timer: LayerTimer) -> None:
        self._layer, self._timer, node = layer, timer, example(_product(layer))
        self._tokens, inputs, columns = shape_of(node.inputs[0])[0], layer.inputs, layer.columns
        self._key = size_class(node), self._tokens
        self._backend = timer.threads.submit(timer.backend, _with_gelu(node) if _has_gelu(layer) else node)
        # Torch keeps a workspace of 32 MB for each thread that has used cuBLAS, so it is timed on this one.
        product = timer.kernels(("cublas", self._key), partial(self._alone, settings.operator(layer), columns, False))
        self._passes = self._seconds_of_passes()
        self._cublas = LIBRARY_LEAD * product + self._passes
        floor = timer.floor(2 * self._tokens * inputs * columns, self._tokens * (inputs + columns))
        tiles = settings.variants(layer, on_hopper)
        if not self._passes and is_near(product, floor):  # then only Hopper's own kernel can keep up
            tiles = [*islice((tile for tile in tiles if isinstance(tile, Pipelined)), 1)]
        self._ours = {tile: timer.threads.submit(self._seconds, tile) for tile in tiles}

    def winner(self) -> Way:
        times = {tile: job.result() for tile, job in self._ours.items()} | {EPILOGUE: self._cublas}
        tile = min(times, key=times.__getitem__)
        theirs = self._backend.result() + (0 if _has_gelu(self._layer) else self._passes)
        return Way(tile, (theirs - times[tile]) * self._layer.tokens / self._tokens if theirs != times[tile] else 0)

    def _seconds_of_passes(self) -> float:
        """What follows a library's product. A sum in the next norm only has that read and write one more tensor."""
        layer = self._layer
        products, results = self._tokens * layer.columns, self._tokens * layer.outputs
        if layer.is_activated or (layer.sum and not layer.is_summed_in_a_norm):
            return self._timer.floor(0, products + results * (2 if layer.sum else 1)) + CUT
        return self._timer.floor(0, 2 * results) if layer.sum else 0

    def _seconds(self, tile: Variant) -> float:
        layer = self._layer
        make = partial(self._alone, settings.kernel(layer, tile), layer.outputs, layer.sum is not None)
        return self._timer.kernels(("linear", tile, _fusion(layer), self._key), make)

    def _alone(self, kernel: Kernel | Operator, outputs: int, adds: bool) -> list[ir.Node]:
        widths = {"source": self._layer.inputs, "addend": outputs, "result": outputs}
        source, addend, result = (
            ir.val(name, self._layer.source.dtype, ir.Shape([self._tokens, width])) for name, width in widths.items()
        )
        operands = [source] if isinstance(kernel, Operator) else [source, addend if adds else None]
        return [kernel_node(kernel, operands, [result])]


def _product(layer: Linear) -> ir.Node:
    """The layer's products as one matmul of rows, in a graph of its own."""
    tokens, inputs, columns = layer.tokens, layer.inputs, layer.columns
    dtype, graph = layer.source.dtype, layer.source.graph
    assert graph is not None
    source, result = (
        ir.val(name, dtype, ir.Shape([tokens, n])) for name, n in (("source", inputs), ("result", columns))
    )
    weight = ir.val("weight", dtype, ir.Shape([inputs, columns]), const_value=ir.tensor(layer.interleaved().matrix))
    node = ir.node("MatMul", [source, weight], outputs=[result], metadata_props={KERNEL_MARK: "1"})
    ir.Graph([source], [result], nodes=[node], opset_imports={"": graph.opset_imports[""]})
    return node


def _with_gelu(node: ir.Node) -> ir.Node:
    """Appends a GELU to an example's graph."""
    graph, (product,) = node.graph, node.outputs
    assert graph is not None
    graph.append(gelu := ir.node("Gelu", [product], outputs=[ir.val("activated", product.dtype, product.shape)]))
    graph.outputs[0] = gelu.outputs[0]
    return node
