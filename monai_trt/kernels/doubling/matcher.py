"""Puts the kernel in the place of a Resize that follows another kernel, where the graph is cut anyway."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from monai_trt.graph.matching import doubled, shape_of
from monai_trt.kernels import nvrtc
from monai_trt.kernels.neighbours import sum_after
from monai_trt.kernels.nodes import (
    CHUNK,
    MOST_VOXELS,
    Kernel,
    add_kernel,
    comes_from_a_kernel,
    editor_at,
    suits_kernels,
    take_over,
)
from monai_trt.kernels.sizing import Launch, Shapes, Sizing, divisor, require

_THREADS = 128


def put(node: ir.Node) -> None:
    """Replaces the node and the sum after it, if it is such a doubling."""
    nearest = doubled(node, "nearest")
    source = nearest or doubled(node, "linear")
    if source and comes_from_a_kernel(source) and suits_kernels(node.outputs[0]):
        total, addend = sum_after(node.outputs[0])
        edit = editor_at(total)
        kernel = doubling_kernel(source, len(shape_of(source)) - 2, nearest is not None, addend is not None)
        result = edit.value(source.dtype, shape_of(total))
        add_kernel(edit, kernel, [source, addend], [result])
        take_over(edit, total, result)


@dataclass(frozen=True)
class Doubling(Sizing):
    """The launches of doubling.cu, for the last so many axes of an image."""

    axes: int

    def launch(self, shapes: Shapes) -> Launch:
        (batch, channels, *sizes), addend = shapes
        kept, grown = sizes[: -self.axes], sizes[-self.axes :]
        result = batch, channels, *kept, *(2 * size for size in grown)
        cells = (1, *kept, *(size + 1 for size in grown))[-3:]
        require(addend in ((), result) and math.prod(result[2:]) <= MOST_VOXELS, shapes)
        arguments = {"voxels": math.prod(sizes), "cells": math.prod(cells), "cells_z": cells[0]}
        arguments |= divisor("cells_y", cells[1]) | divisor("cells_x", cells[2])
        return Launch((-(-math.prod(cells) * (channels // CHUNK) // _THREADS), 1), _THREADS, arguments, [result])


def doubling_kernel(source: ir.Value, axes: int, is_nearest: bool = False, adds: bool = False) -> Kernel:
    """Returns the kernel that doubles all of an image's axes, or the last alone."""
    channels, sizing = shape_of(source)[1], Doubling(axes)
    macros = {"axes": axes, "chunks": channels // CHUNK, "nearest": is_nearest, "adds": adds, "threads": _THREADS}
    names = list(sizing.launch([(1, 1, 1, 1), ()]).sizes)
    return Kernel("doubling", sizing, nvrtc.compiled(["doubling/doubling"], source.dtype, macros, names))
