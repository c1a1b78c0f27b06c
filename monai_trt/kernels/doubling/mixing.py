"""A linear doubling and a convolution with kernel 3, in a quarter of the arithmetic.

Both are linear, so along two axes they swap places: a convolution applies each of those nine taps at the low
resolution, and mixing.cu doubles, shifts and adds the results. A third axis would move more data than it saves work.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import ConvolutionNode, is_marked, only_reader, shape_of, upsampled_convolution
from monai_trt.kernels import nvrtc
from monai_trt.kernels.doubling.matcher import doubling_kernel
from monai_trt.kernels.gpu import multiprocessors
from monai_trt.kernels.neighbours import Activation, activation_after
from monai_trt.kernels.nodes import (
    MOST_VOXELS,
    Kernel,
    add_kernel,
    can_be_channels_last,
    editor_at,
    suits_kernels,
    take_over,
)
from monai_trt.kernels.norm.matcher import is_normed
from monai_trt.kernels.sizing import Launch, Shapes, Sizing, require

LEAST_TERMS = 1700  # of each result's sum. With fewer, moving the taps' results takes longer than the work it saves
_THREADS = 256
_LONGEST_SPAN = 32  # planes, whose moments a thread sums in fp32


def place(model: ir.Model) -> None:
    """Replaces each such pair with a smaller convolution, which is yet to get its kernel, and ours around it."""
    for node in list(filter(is_marked, model.graph)):
        found, large = upsampled_convolution(node, "linear"), node.inputs[0]
        if found and large and only_reader(large) and _fits(found, node.outputs[0]):
            _put(found, large, node.outputs[0])


def _fits(found: ConvolutionNode, result: ir.Value) -> bool:
    is_wide = len(found.weight) % 32 == 0 and found.weight[0].size >= LEAST_TERMS
    return is_wide and all(can_be_channels_last(each) and suits_kernels(each) for each in (found.source, result))


def _put(found: ConvolutionNode, large: ir.Value, convolved: ir.Value) -> None:
    edit, source, (outputs, inputs, _, _, *last) = editor_at(convolved), found.source, found.weight.shape
    batch, _, *sizes = *shape_of(source)[:4], *shape_of(large)[4:]
    if last:
        doubled = edit.value(source.dtype, [batch, inputs, *sizes])
        add_kernel(edit, doubling_kernel(source, axes=1), [source, None], [doubled])
        source = doubled
    weight = np.moveaxis(found.weight, (2, 3), (0, 1)).reshape(9 * outputs, inputs, 1, 1, *last)
    taps = edit.node("Conv", [source, weight], [batch, 9 * outputs, *sizes], pads=[0, 0, *[1] * len(last)] * 2)

    old, activation = activation_after(convolved)
    sizing = Mixing(outputs, is_normed(old))
    edit, result = editor_at(old), edit.value(source.dtype, shape_of(old))
    moments = edit.value(ir.DataType.FLOAT, [batch, None if sizing.gives_moments else 0, outputs, 2])
    bias = np.zeros(outputs) if found.bias is None else found.bias
    add_kernel(edit, sizing.kernel(source.dtype, bias, activation), [taps], [result, moments])
    take_over(edit, old, result)


@dataclass(frozen=True)
class Mixing(Sizing):
    """The launches of mixing.cu. It gives an image and its partial moments."""

    channels: int
    gives_moments: bool

    @property
    def _lanes(self) -> int:
        return math.gcd(self.channels // 4, 32)

    def launch(self, shapes: Shapes) -> Launch:
        ((batch, taps, planes, rows, *last),) = shapes
        columns, result = math.prod(last), (batch, self.channels, 2 * planes, 2 * rows, *last)
        require(taps == 9 * self.channels and max(math.prod(result[2:]), columns * taps) <= MOST_VOXELS, shapes)
        tiles = -(-rows // (_THREADS // self._lanes)) * columns
        blocks = tiles * self.channels // 4 // self._lanes
        filling = min(-(-4 * multiprocessors() // max(batch * blocks, 1)), planes // 4)
        spans = max(-(-planes // _LONGEST_SPAN), filling, 1)
        sizes = {"planes": planes, "rows": rows, "columns": columns, "span": -(-planes // spans)}
        moments = batch, self.gives_moments * spans * tiles, self.channels, 2
        return Launch((blocks, spans), _THREADS, sizes, [result, moments])

    def kernel(self, dtype: ir.DataType | None, bias: np.ndarray, activation: Activation) -> Kernel:
        """Returns the kernel that ends with this bias and activation."""
        macros = vars(self) | {"lanes": self._lanes, "threads": _THREADS, "activation": activation.name}
        code = nvrtc.compiled(["doubling/mixing"], dtype, macros, ["planes", "rows", "columns", "span"])
        return Kernel("mixing", self, code, bias.astype(np.float32).tobytes, (activation.slope,))
