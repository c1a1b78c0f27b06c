"""What a convolution kernel is compiled for, and how its work and weights are laid out."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import ConvolutionNode
from monai_trt.kernels import nvrtc
from monai_trt.kernels.nodes import HALVES, Kernel

_SHARED_BYTES = 227 * 1024
_PITCH = 101  # a plane's 100 places, and one more against bank conflicts


@dataclass(frozen=True)
class ConvolutionSettings:
    dtype: ir.DataType | None
    samples: int
    sizes: tuple[int, ...]
    normalises: bool  # its input, and then activates it
    slope: float
    silu: bool
    adds: bool  # to its result
    broadcasts: bool  # what it adds
    gives_moments: bool


def compiled(settings: ConvolutionSettings, layer: ConvolutionNode) -> Kernel:
    outputs, inputs = layer.weight.shape[:2]
    tile, groups, shared_bytes = tiling(inputs, outputs)
    blocks = _blocks(outputs // tile * settings.samples)
    cubin = nvrtc.compiled(
        "convolution/convolution",
        **dict(zip(["DEPTH", "HEIGHT", "WIDTH"], settings.sizes, strict=True)),
        **{"MULTIPLY(sums, a, b)": _multiplication(3 * tile)},
        HALF=HALVES[settings.dtype],
        INPUTS=inputs,
        OUTPUTS=outputs,
        TILE=tile,
        GROUPS=groups,
        BLOCKS=blocks,
        PITCH=_PITCH,
        NORMALISES=settings.normalises,
        SLOPE=settings.slope,
        SILU=settings.silu,
        ADDS=settings.adds,
        BROADCASTS=settings.broadcasts,
        MOMENTS=settings.gives_moments,
    )
    return Kernel("convolution", (blocks, outputs // tile), 128 * groups, shared_bytes, cubin, _packed(layer, tile))


def tiling(inputs: int, outputs: int) -> tuple[int, int, int]:
    """A block's output channels, warpgroups and bytes of shared memory. Wide tiles leave registers for two groups."""
    for tile in range(48, 0, -8):
        groups = 2 if tile > 32 else 3
        if outputs % tile == 0 and (size := 2 * inputs * (27 * tile + groups * _PITCH)) <= _SHARED_BYTES:
            break
    return tile, groups, size


def _blocks(jobs: int) -> int:
    """For each sample and tile. A multiprocessor takes one at a time, so few should be idle in the last round."""
    room = nvrtc.multiprocessors()
    return max(range(1, max(room // jobs, 4) + 1), key=lambda blocks: blocks / math.ceil(blocks * jobs / room))


def _multiplication(columns: int) -> str:
    """wgmma names each register of its result."""
    count = columns // 2
    names = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    operation = f'"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32." HALF "." HALF'
    return f'asm volatile({operation} " {{{names}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;" : {sums} : "l"(a), "l"(b))'


def _packed(layer: ConvolutionNode, tile: int) -> bytes:
    """As [tile][y][x][chunk][z][output][8], and then the bias."""
    outputs, inputs = layer.weight.shape[:2]
    weights = layer.weight.reshape(outputs // tile, tile, inputs // 8, 8, 3, 3, 3).transpose(0, 5, 6, 2, 4, 1, 3)
    return weights.tobytes() + (np.zeros(outputs) if layer.bias is None else layer.bias).astype(np.float32).tobytes()
