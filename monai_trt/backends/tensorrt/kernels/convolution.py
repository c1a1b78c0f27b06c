"""A 3D convolution in one kernel with the norm and activation before it, and the sum and moments after it."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....export.rewrites.editing import Editor
from ....export.rewrites.matching import ConvolutionNode, NormNode, constant, convolution, is_a, only_reader, shape_of
from ....export.rewrites.own_kernels import is_marked
from .nodes import HALVES, Kernel, add_kernel
from .norm import fitting_norm, scale_and_shift
from .nvrtc import compiled, multiprocessors

_SHARED_BYTES = 227 * 1024
_PITCH = 101  # a plane's 100 places, and one more against bank conflicts


@dataclass(frozen=True)
class _Before:
    norm: NormNode
    slope: float = 1  # of a leaky ReLU
    silu: bool = False


def place(model: ir.Model) -> None:
    for node in list(filter(is_marked, model.graph)):
        found = convolution(node, "Conv", kernel=3, stride=1, padding=1)
        if found is not None and found.source.dtype in HALVES:
            last, addend = _sum_after(node) or (node, None)
            edit = Editor(model.graph, last)
            old = last.outputs[0]
            new = _fused(edit, found, addend, any(map(fitting_norm, old.consumers())))
            for reader, index in list(old.uses()):
                reader.replace_input_with(index, new)
            edit.replace_with(edit.node("Identity", [new], shape_of(new)))  # for the model to return, if it does


def _fused(edit: Editor, found: ConvolutionNode, addend: ir.Value | None, gives_moments: bool) -> ir.Value:
    (batch, inputs, *sizes), outputs, dtype = shape_of(found.source), len(found.weight), found.source.dtype
    assert dtype is not None
    before = _norm_before(found.source)
    tile, groups, shared_bytes = _tiling(inputs, outputs)
    blocks = _blocks(outputs // tile * (batch if isinstance(batch, int) else 1))
    cubin = compiled(
        "convolution",
        **dict(zip(["DEPTH", "HEIGHT", "WIDTH"], sizes, strict=True)),
        **{"MULTIPLY(sums, a, b)": _multiplication(3 * tile)},
        HALF=HALVES[dtype],
        INPUTS=inputs,
        OUTPUTS=outputs,
        TILE=tile,
        GROUPS=groups,
        BLOCKS=blocks,
        PITCH=_PITCH,
        NORMALISES=before is not None,
        SLOPE=before.slope if before else 1,
        SILU=before is not None and before.silu,
        ADDS=addend is not None,
        BROADCASTS=shape_of(addend)[2:] != sizes,
        MOMENTS=gives_moments,
    )
    kernel = Kernel("convolution", (blocks, outputs // tile), 128 * groups, shared_bytes, cubin, _packed(found, tile))
    source, affine = (before.norm.source, scale_and_shift(edit, before.norm)) if before else (found.source, [None] * 2)
    result = edit.value(dtype, [batch, outputs, *sizes])
    moments = edit.value(ir.DataType.FLOAT, [batch, gives_moments * blocks * groups * 4, outputs, 2])
    add_kernel(edit, kernel, [source, *affine, addend], [result, moments])
    return result


def _sum_after(node: ir.Node) -> tuple[ir.Node, ir.Value] | None:
    """The Add that alone reads the result, and what it adds: an image, or a value for each sample and channel."""
    result = node.outputs[0]
    if (reader := only_reader(result)) is None or not is_a(reader, "Add"):
        return None
    (addend,) = (value for value in reader.inputs if value and value is not result)
    shape = shape_of(result)
    fits = addend.dtype == result.dtype and shape_of(addend) in (shape, [*shape[:2], 1, 1, 1])
    return (reader, addend) if fits and constant(addend) is None and shape[0] != ir.SymbolicDim(None) else None


def _norm_before(source: ir.Value) -> _Before | None:
    """A norm and an activation whose results only the convolution reads."""
    node = source.producer()
    if node is None or not only_reader(source):
        return None
    if norm := fitting_norm(node):
        return _Before(norm)
    for normed in filter(None, node.inputs):
        if (norm := fitting_norm(normed.producer())) is None or normed.is_graph_output():
            continue
        if is_a(node, "Relu", "LeakyRelu") and only_reader(normed):
            return _Before(norm, node.attributes.get_float("alpha", 0.01 if node.op_type == "LeakyRelu" else 0))
        others = [reader for reader in normed.consumers() if reader is not node]
        gates = [is_a(other, "Sigmoid") and only_reader(other.outputs[0]) is node for other in others]
        if is_a(node, "Mul") and gates == [True]:
            return _Before(norm, silu=True)
    return None


def _tiling(inputs: int, outputs: int) -> tuple[int, int, int]:
    """A block's output channels, warpgroups and bytes of shared memory. Wide tiles leave registers for two groups."""
    for tile in range(48, 0, -8):
        groups = 2 if tile > 32 else 3
        if outputs % tile == 0 and (size := 2 * inputs * (27 * tile + groups * _PITCH)) <= _SHARED_BYTES:
            break
    return tile, groups, size


def _blocks(jobs: int) -> int:
    """For each sample and tile. A multiprocessor takes one at a time, so few should be idle in the last round."""
    room = multiprocessors()
    return max(range(1, max(room // jobs, 4) + 1), key=lambda blocks: blocks / math.ceil(blocks * jobs / room))


def _multiplication(columns: int) -> str:
    """wgmma names each register of its result."""
    count = columns // 2
    names = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    operation = f'"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32." HALF "." HALF'
    return f'asm volatile({operation} " {{{names}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;" : {sums} : "l"(a), "l"(b))'


def _packed(found: ConvolutionNode, tile: int) -> bytes:
    """As [tile][y][x][chunk][z][output][8], and then the bias."""
    outputs, inputs = found.weight.shape[:2]
    weights = found.weight.reshape(outputs // tile, tile, inputs // 8, 8, 3, 3, 3).transpose(0, 5, 6, 2, 4, 1, 3)
    return weights.tobytes() + (np.zeros(outputs) if found.bias is None else found.bias).astype(np.float32).tobytes()
