"""A 3D convolution in one kernel with the norm and activation before it, and the sum and moments after it."""

import math

import numpy as np
import onnx_ir as ir

from ....export.rewrites.editing import Editor
from ....export.rewrites.matching import ConvolutionNode, NormNode, convolution, private_producer, samples, shape_of
from ....export.rewrites.own_kernels import is_marked
from .neighbours import Activation, activation_after, sum_after
from .nodes import HALVES, Kernel, add_kernel, editor_at, take_over
from .norm import fitting_norm, scale_and_shift
from .nvrtc import compiled, multiprocessors

_SHARED_BYTES = 227 * 1024
_MOST_TILES = 2  # that take in a norm. Each repeats it, so more are slower than a pass of its own
_PITCH = 101  # a plane's 100 places, and one more against bank conflicts


def place(model: ir.Model) -> None:
    for node in list(filter(is_marked, model.graph)):
        found = convolution(node, "Conv", kernel=3, stride=1, padding=1)
        if found is not None and found.source.dtype in HALVES:
            total, addend = sum_after(node.outputs[0], per_channel=True)
            edit, is_normed = editor_at(total), any(map(fitting_norm, total.consumers()))
            take_over(edit, total, _fused(edit, found, addend, is_normed))


def _fused(edit: Editor, found: ConvolutionNode, addend: ir.Value | None, gives_moments: bool) -> ir.Value:
    (batch, inputs, *sizes), outputs, dtype = shape_of(found.source), len(found.weight), found.source.dtype
    tile, groups, shared_bytes = _tiling(inputs, outputs)
    norm, activation = _norm_before(found.source, outputs // tile)
    blocks = _blocks(outputs // tile * samples(found.source))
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
        NORMALISES=norm is not None,
        SLOPE=activation.slope,
        SILU=activation.silu,
        ADDS=addend is not None,
        BROADCASTS=shape_of(addend)[2:] != sizes,
        MOMENTS=gives_moments,
    )
    kernel = Kernel("convolution", (blocks, outputs // tile), 128 * groups, shared_bytes, cubin, _packed(found, tile))
    operands = [norm.source, *scale_and_shift(edit, norm, norm.source)] if norm else [found.source, None, None]
    result = edit.value(dtype, [batch, outputs, *sizes])
    moments = edit.value(ir.DataType.FLOAT, [batch, gives_moments * blocks * groups * 4, outputs, 2])
    add_kernel(edit, kernel, [*operands, addend], [result, moments])
    return result


def _norm_before(source: ir.Value, tiles: int) -> tuple[NormNode | None, Activation]:
    """A norm and its activation, if only the convolution reads their result."""
    producer = private_producer(source) if tiles <= _MOST_TILES else None
    for node in [producer, *producer.predecessors()] if producer else []:
        if (norm := fitting_norm(node)) and (activation := activation_after(node.outputs[0])).result is source:
            return norm, activation
    return None, Activation(source)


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
