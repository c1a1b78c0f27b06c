"""Puts kernels in the place of a part of a chain that only casts images or moves their channels."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from monai_trt.graph.matching import is_a, is_image, shape_of
from monai_trt.kernels import nvrtc
from monai_trt.kernels.nodes import CHUNK, HALVES, Kernel, kernel_node
from monai_trt.kernels.sizing import Launch, Shapes, Sizing

_THREADS = 128


@dataclass(frozen=True)
class Conversion(Sizing):
    """The launches of conversion.cu."""

    moves_channels: bool

    def launch(self, shapes: Shapes) -> Launch:
        ((_, channels, *sizes),) = shapes
        voxels = math.prod(sizes)
        threads = -(-voxels // CHUNK) * channels // CHUNK if self.moves_channels else -(-voxels * channels // CHUNK)
        return Launch((-(-threads // _THREADS), 1), _THREADS, {"voxels": voxels, "channels": channels}, [shapes[0]])


def conversions(part: ir.Graph, channels_last: set[ir.Value]) -> list[ir.Node]:
    """Returns a kernel node for each output of a graph that only converts its inputs, and else nothing."""
    nodes = []
    for result in part.outputs:
        source, dtypes = result, {result.dtype}
        while is_a(node := source.producer(), "Cast", "Identity") and node and node.inputs[0]:
            source = node.inputs[0]
            dtypes.add(source.dtype)
        halves = dtypes - {ir.DataType.FLOAT}
        is_direct = source.is_graph_input() and dtypes == {source.dtype, result.dtype}
        if not (is_direct and is_image(source) and len(halves) == 1 and halves <= HALVES.keys()):
            return []
        moves = (result in channels_last) - (source in channels_last)
        given, made = (ir.val(each.name, each.dtype, each.shape) for each in (source, result))
        nodes.append(kernel_node(_kernel(source, result, halves.pop(), moves), [given], [made]))
    return nodes


def _kernel(source: ir.Value, result: ir.Value, half: ir.DataType | None, moves: int) -> Kernel:
    types = {name: "Half" if each.dtype == half else "float" for name, each in (("source", source), ("result", result))}
    macros = {"gathers": moves > 0, "scatters": moves < 0, "chunks": shape_of(source)[1] // CHUNK if moves else 1}
    code = nvrtc.compiled(
        ["conversion/conversion"], half, types | macros | {"threads": _THREADS}, ["voxels", "channels"]
    )
    return Kernel("conversion", Conversion(bool(moves)), code)
