"""What a tiled kernel is compiled for, the tiles worth trying, and how its weights are laid out."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from monai_trt.kernels import triton_compiler
from monai_trt.kernels.neighbours import Curve
from monai_trt.kernels.nodes import Kernel
from monai_trt.kernels.tiled.layer import Geometry, Layer

_AXES = {"source": 1, "result": 1, "kernel": 1, "stride": 1, "dilation": 1, "padding": 0}  # with an absent one's value


class Tile(NamedTuple):
    rows: int  # voxels
    columns: int  # output channels
    depth: int  # terms of a sum at a time
    warps: int
    stages: int


@dataclass(frozen=True)
class TiledSettings:
    dtype: ir.DataType | None
    geometry: Geometry
    tile: Tile
    second_inputs: int = 0  # the last channels, which come from a second image
    before: Curve | None = None  # follows a scale and a shift of the source
    after: Curve | None = None
    last: Curve | None = None  # follows the sum with another image
    gives_moments: bool = False

    @property
    def parts(self) -> int:
        return -(-math.prod(self.geometry.result) // self.tile.rows)

    @property
    def padded_outputs(self) -> int:
        return _rounded_up(self.geometry.outputs, self.tile.columns)

    @property
    def terms(self) -> list[int]:
        """The rows of weights for each source."""
        taps, channels = (
            math.prod(self.geometry.kernel),
            (self.geometry.inputs - self.second_inputs, self.second_inputs),
        )
        return [taps, 0] if self.geometry.is_depthwise else [_rounded_up(taps * n, self.tile.depth) for n in channels]


def tiles(geometry: Geometry) -> list[Tile]:
    """Few, since each takes a second to compile."""
    columns = min(max(1 << (geometry.outputs - 1).bit_length(), 16), 128)
    if geometry.is_depthwise:
        columns = min(columns, 64)
        return [Tile(size // columns, columns, 1, warps, 1) for size, warps in [(2048, 4), (4096, 4), (8192, 8)]]
    terms = math.prod(geometry.kernel) * geometry.inputs
    depth = min(max(1 << (terms - 1).bit_length(), 16), 64)
    if geometry.inputs % 8:  # each value is gathered by itself
        shapes = [(128, columns, 32, 4, 2), (128, columns, 16, 4, 1), (64, columns, 32, 4, 2)]
    elif math.prod(geometry.result) * geometry.outputs < 2**19:  # too few large tiles to fill a GPU
        shapes = [(64, 64, 64, 4, 4), (64, 32, 128, 4, 4), (128, 64, 64, 4, 4)]
    elif columns == 128:
        shapes = [(128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (256, 128, 64, 8, 3), (128, 64, 64, 4, 3)]
    else:
        shapes = [
            (128, columns, 64, 4, 3),
            (128, columns, 32, 4, 4),
            (256, columns, 32, 4, 3),
            (256, columns, 64, 8, 3),
        ]
    limits = (256, columns, depth if terms <= 64 else 128, 8, 4)
    return list(dict.fromkeys(Tile(*map(min, shape, limits)) for shape in shapes))


def compiled(settings: TiledSettings, layer: Layer) -> Kernel:
    return replace(_code(settings, triton_compiler.architecture()), weights=packed(settings, layer))


@cache
def _code(settings: TiledSettings, architecture: int) -> Kernel:
    half = "*fp16" if settings.dtype == ir.DataType.FLOAT16 else "*bf16"
    names = ["source", "second", "scale", "shift", "addend", "result", "moments", "weights"]
    pointers = {name: "*fp32" if name in ("scale", "shift", "moments") else half for name in names}
    function, tile = "depthwise" if settings.geometry.is_depthwise else "dense", settings.tile
    blocks = settings.parts * settings.padded_outputs // tile.columns
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    constants = {"S": flattened(settings)}
    return triton_compiler.compiled("tiled", function, pointers, constants, blocks, architecture, options)


def flattened(settings: TiledSettings) -> dict[str, Any]:
    geometry, curves = (
        settings.geometry,
        {name: getattr(settings, name) or Curve() for name in ("before", "after", "last")},
    )
    return {
        **{
            f"{name}_{axis}": size
            for name, absent in _AXES.items()
            for axis, size in zip("zyx", (absent, *getattr(geometry, name))[-3:], strict=True)
        },
        **settings.tile._asdict(),
        **{name: curve.name for name, curve in curves.items()},
        **{f"{name}_slope": float(curve.slope) for name, curve in curves.items()},
        "inputs": geometry.inputs - settings.second_inputs,
        "second_inputs": settings.second_inputs,
        "outputs": geometry.outputs,
        "padded_outputs": settings.padded_outputs,
        "taps": math.prod(geometry.kernel),
        "source_voxels": math.prod(geometry.source),
        "result_voxels": math.prod(geometry.result),
        "parts": settings.parts,
        "first_weights": settings.terms[0] * settings.padded_outputs,
        "all_weights": sum(settings.terms) * settings.padded_outputs,
        "is_transposed": geometry.is_transposed,
        "normalises": settings.before is not None,
        "adds": settings.last is not None,
        "gives_moments": settings.gives_moments,
    }


def packed(settings: TiledSettings, layer: Layer) -> bytes:
    """For each source as [tap][input][output], and then the bias in fp32."""
    assert settings.dtype is not None
    outputs, inputs = layer.weight.shape[:2]
    by_tap = layer.weight.reshape(outputs, inputs, -1).transpose(2, 1, 0).astype(settings.dtype.numpy())
    spare, pieces = settings.padded_outputs - outputs, []
    for share, terms in zip(np.split(by_tap, [inputs - settings.second_inputs], axis=1), settings.terms, strict=True):
        rows = share.reshape(-1, outputs)
        pieces.append(np.pad(rows, [(0, terms - len(rows)), (0, spare)]))
    bias = np.zeros(outputs) if layer.bias is None else layer.bias
    return b"".join(piece.tobytes() for piece in (*pieces, np.pad(bias.astype(np.float32), (0, spare))))


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step
