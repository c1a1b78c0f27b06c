"""What the three kernels of a norm are compiled for."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import NormNode, samples, shape_of
from monai_trt.kernels import nvrtc
from monai_trt.kernels.nodes import HALVES, Kernel

THREADS = 256
_LONGEST_SUM = 128  # in fp32. Longer ones would lose a variance that is small beside the mean


@dataclass(frozen=True)
class NormaliseSettings:
    """The macros of normalise.cu."""

    channels: int
    adds: bool
    adds_last: bool
    scales_addend: bool
    slope: float
    silu: bool


def moments_kernel(image: ir.Value) -> Kernel:
    return _over_rows("moments", image)


def affine_kernel(norm: NormNode, parts: int) -> Kernel:
    _, channels, *sizes = shape_of(norm.source)
    members = channels // norm.groups
    threads = min(1024, 32 << (parts * members // 256).bit_length())
    cubin = nvrtc.compiled(
        "norm/affine",
        HALF=HALVES[norm.source.dtype],
        THREADS=threads,
        PARTS=parts,
        CHANNELS=channels,
        MEMBERS=members,
        COUNT=members * math.prod(sizes),
        EPSILON=norm.epsilon,
    )
    weights = np.stack([norm.scale, norm.bias]).astype(np.float32).tobytes()
    return Kernel("affine", (norm.groups, 1), threads, 0, cubin, weights)


def normalise_kernel(image: ir.Value, settings: NormaliseSettings) -> Kernel:
    return _over_rows("normalise", image, **{name.upper(): value for name, value in asdict(settings).items()})


def _over_rows(function: str, image: ir.Value, **macros: Any) -> Kernel:
    _, row, *sizes = shape_of(image)
    chunks, rows = row // 8, math.prod(sizes)
    lanes = THREADS // chunks
    filling = 4 * nvrtc.multiprocessors() / samples(image)
    blocks = math.ceil(max(min(filling, rows / lanes), rows / lanes / _LONGEST_SUM))
    cubin = nvrtc.compiled(
        f"norm/{function}", HALF=HALVES[image.dtype], CHUNKS=chunks, LANES=lanes, ROWS=rows, BLOCKS=blocks, **macros
    )
    return Kernel(function, (blocks, 1), chunks * lanes, 0, cubin)
