"""The kernel of pipelined.cu, for linear layers on Hopper."""

import math
from dataclasses import dataclass
from functools import partial

from monai_trt.kernels import hopper, nvrtc
from monai_trt.kernels.convolution.layer import bytes_in_order
from monai_trt.kernels.gpu import multiprocessors
from monai_trt.kernels.linear.layer import Linear, tokens_and_result
from monai_trt.kernels.nodes import Kernel
from monai_trt.kernels.sizing import Launch, Shapes, Sizing, TensorMap

_ROWS, _DEPTH = 128, 64
_WIDTHS = 256, 192, 128
_MOST_STAGES = 6
_TRIED = 2


@dataclass(frozen=True)
class Pipelined(Sizing):
    """A variant for tiles of so many `columns`. It takes a source and an addend, whose shape the result has."""

    inputs: int
    outputs: int
    columns: int
    column_tiles: int

    def launch(self, shapes: Shapes) -> Launch:
        tokens, result = tokens_and_result(shapes, self.inputs, self.outputs)
        tiles = {"row_tiles": -(-tokens // _ROWS), "column_tiles": self.column_tiles}
        sizes = {"tokens": tokens, "outputs": self.outputs, "steps": -(-self.inputs // _DEPTH)} | tiles
        blocks = min(math.prod(tiles.values()), multiprocessors())
        return Launch((blocks, 1, 1), 384, sizes, [result], TensorMap((tokens, self.inputs), (_ROWS, _DEPTH)))

    def kernel(self, layer: Linear) -> Kernel:
        """Returns the layer's kernel. Its code depends on no width but the tile's."""
        stage_bytes = 2 * _DEPTH * (_ROWS + self.columns) + 16  # with its barriers
        stages = min(hopper.SHARED_BYTES // stage_bytes, _MOST_STAGES)
        macros = {"columns": self.columns, "stages": stages, "activation": layer.activation.name}
        macros |= {"gates": len(layer.products) > 1, "adds": layer.sum is not None}
        macros |= hopper.wgmma("multiply", self.columns)
        sizes = tuple(self.launch([(1, self.inputs), ()]).sizes)
        code = nvrtc.compiled(["hopper", "linear/pipelined"], layer.source.dtype, macros, sizes, stages * stage_bytes)
        weights = partial(self._packed, layer)
        return Kernel("pipelined", self, code, weights, layer.activation.coefficients, channels_last=False)

    def _packed(self, layer: Linear) -> bytes:
        """The columns are so ordered that a thread gets 8 side by side out of each 32."""
        scale, (matrix, bias) = layer.padded_scale(self.columns), layer.padded(_DEPTH, self.columns)
        tiled = matrix.reshape(-1, _DEPTH // 8, 8, self.column_tiles, self.columns // 32, 4, 4, 2)
        return scale.tobytes() + bias.tobytes() + bytes_in_order(tiled.transpose(3, 0, 1, 4, 6, 5, 7, 2))


def variants(layer: Linear) -> list[Pipelined]:
    """Returns the few that are likely fastest. A narrow tile has more operands to fetch, but wastes less at the end."""

    def cycles(variant: Pipelined) -> int:
        rounds = -(-variant.column_tiles * -(-layer.tokens // _ROWS) // multiprocessors())
        return rounds * (variant.columns + 32)

    found = (Pipelined(layer.inputs, layer.outputs, width, -(-layer.columns // width)) for width in _WIDTHS)
    return sorted(found, key=cycles)[:_TRIED]
