"""Puts the kernel in the place of a pooling that follows another kernel."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from monai_trt.graph.matching import is_a, shape_of
from monai_trt.kernels import nvrtc
from monai_trt.kernels.convolution.layer import Geometry, geometry_of
from monai_trt.kernels.nodes import CHUNK, Kernel, add_kernel, comes_from_a_kernel, editor_at, take_over
from monai_trt.kernels.sizing import Launch, Shapes, Sizing, by_axis, divisor, require

_THREADS = 128
_MOST_TAPS = 64  # one thread reads them all


@dataclass(frozen=True)
class Pooling(Sizing):
    """The launches of pooling.cu."""

    geometry: Geometry

    def launch(self, shapes: Shapes) -> Launch:
        ((batch, channels, *axes),), sizes = shapes, self.geometry.sizes(shapes[0])
        require(self.geometry.takes(sizes), shapes)
        voxels = math.prod(sizes.result)
        arguments = by_axis(source=sizes.source) | {"source_voxels": math.prod(sizes.source), "result_voxels": voxels}
        arguments |= divisor("result_y", sizes.result[1]) | divisor("result_x", sizes.result[2])
        result = batch, channels, *sizes.result[-len(axes) :]
        return Launch((-(-voxels * (channels // CHUNK) // _THREADS), 1), _THREADS, arguments, [result])


def put(node: ir.Node) -> None:
    """Replaces the node if it is such a pooling, whose windows lie within the padded image."""
    if not is_a(node, "MaxPool", "AveragePool") or node.attributes.get_int("ceil_mode"):
        return
    source, (result, *indices), attributes = node.inputs[0], node.outputs, node.attributes
    if not (source and comes_from_a_kernel(source)) or any(each.uses() or each.is_graph_output() for each in indices):
        return
    geometry = geometry_of(node, attributes.get_ints("kernel_shape", []))
    if geometry is None or geometry.taps > _MOST_TAPS or set(geometry.dilation) != {1}:
        return
    macros = geometry.constants() | {"chunks": geometry.inputs // CHUNK, "threads": _THREADS}
    macros |= {"averages": is_a(node, "AveragePool"), "counts_padding": attributes.get_int("count_include_pad", 0)}
    names = list(Pooling(Geometry(1, 1)).launch([(1, 1, 1, 1)]).sizes)
    kernel = Kernel("pooling", Pooling(geometry), nvrtc.compiled(["pooling/pooling"], source.dtype, macros, names))
    edit = editor_at(result)
    add_kernel(edit, kernel, [source], [pooled := edit.value(source.dtype, shape_of(result))])
    take_over(edit, result, pooled)
