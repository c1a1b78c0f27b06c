"""What the kernels of a linear layer are compiled for, and how they are launched. No code depends on a width."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from monai_trt.kernels import triton_compiler
from monai_trt.kernels.convolution.layer import bytes_in_order
from monai_trt.kernels.gpu import multiprocessors
from monai_trt.kernels.linear import pipelined
from monai_trt.kernels.linear.layer import Linear, tokens_and_result
from monai_trt.kernels.linear.pipelined import Pipelined
from monai_trt.kernels.nodes import HALVES, Kernel, Operator
from monai_trt.kernels.sizing import Launch, Shapes, Sizing


class Tile(NamedTuple):
    """The products that a block computes at a time."""

    rows: int
    columns: int
    depth: int  # terms of a sum at a time
    warps: int
    stages: int


Variant = Tile | Pipelined

_TWO_BLOCKS = Tile(128, 128, 64, 4, 3)  # on a multiprocessor, so that one multiplies while the other stores
_WIDE = Tile(128, 256, 64, 8, 3)
_SMALL = Tile(64, 128, 64, 4, 3)
EPILOGUE = Tile(32, 128, 0, 4, 1)  # which multiplies nothing


@dataclass(frozen=True)
class LinearSizing(Sizing):
    """The launches of both kernels, which take a source and an addend. The result has the addend's shape."""

    inputs: int
    outputs: int
    rows: int
    column_tiles: int
    warps: int

    def launch(self, shapes: Shapes) -> Launch:
        tokens, result = tokens_and_result(shapes, self.inputs, self.outputs)
        tiles = {"row_tiles": -(-tokens // self.rows), "column_tiles": self.column_tiles}
        sizes = {"tokens": tokens, "inputs": self.inputs, "outputs": self.outputs} | tiles
        return Launch((math.prod(tiles.values()), 1, 1), 32 * self.warps, sizes, [result])


def variants(layer: Linear, on_hopper: bool) -> list[Variant]:
    """Returns the variants that are timed for a layer."""
    tiles = layer.tokens * layer.columns / (128 * 256)
    is_short = layer.inputs <= 256 or layer.columns <= 128 or tiles < 2 * multiprocessors()
    if on_hopper:
        return [_SMALL if 2 * tiles < multiprocessors() else _TWO_BLOCKS, *pipelined.variants(layer)]
    return [_TWO_BLOCKS, _SMALL if is_short else _WIDE]


def kernel(layer: Linear, tile: Variant) -> Kernel:
    """Returns the layer's kernel in this variant. With EPILOGUE, it takes what the layer's `operator` gives."""
    if isinstance(tile, Pipelined):
        return tile.kernel(layer)
    (rows, columns, depth, warps, stages), inputs, products = tile, layer.inputs, layer.columns
    function, count = "linear" if depth else "epilogue", len(layer.products)
    sizing = LinearSizing(inputs if depth else products, layer.outputs, rows, -(-products // columns), warps)
    arguments = dict.fromkeys(("source", "addend", "result", "weights"), f"*{HALVES[layer.source.dtype]}")
    arguments |= dict.fromkeys(("first", "third", "fifth"), "fp32")
    constants = {"rows": rows, "columns": columns, "depth": depth, "gates": count > 1}
    constants |= {"is_ragged": depth > 0 and inputs % depth > 0, "adds": layer.sum is not None}
    sizes = tuple(sizing.launch([(1, sizing.inputs), ()]).sizes)
    code = triton_compiler.compiled(
        "linear", function, arguments, sizes, constants | {"activation": layer.activation.name}, warps, stages
    )
    weights = partial(_packed, layer, columns, depth)
    return Kernel(function, sizing, code, weights, layer.activation.coefficients, channels_last=False)


def operator(layer: Linear) -> Operator:
    """Returns cuBLAS's step for the layer's products. Its weights are the matrix as [output][input], and the bias."""
    inputs, outputs = layer.inputs, layer.columns

    def weights() -> bytes:
        matrix, bias = layer.interleaved()
        return bytes_in_order(matrix.T) + bias.astype(matrix.dtype).tobytes()

    return Operator("cublas", {"inputs": inputs, "outputs": outputs}, [(inputs + 1) * outputs], weights, False)


def _packed(layer: Linear, columns: int, depth: int) -> bytes:
    scale = layer.padded_scale(columns)
    if not depth:
        return scale.tobytes()
    matrix, bias = layer.padded(depth, columns)
    tiled = matrix.reshape(-1, depth, len(bias) // columns, columns).transpose(2, 0, 3, 1)
    return scale.tobytes() + bias.tobytes() + bytes_in_order(tiled)
