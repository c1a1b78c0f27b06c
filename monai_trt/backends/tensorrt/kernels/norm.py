"""An instance or group norm as a scale and a shift, which TensorRT or a convolution of ours applies on its way.

A convolution of ours gives the moments with its result. Otherwise they take one pass over the tensor.
"""

import math

import numpy as np
import onnx_ir as ir

from ....export.rewrites.editing import Editor, replace_nodes
from ....export.rewrites.matching import NormNode, normalisation, shape_of
from ....export.rewrites.own_kernels import is_marked
from ..layout import can_be_channels_last
from .nodes import HALVES, Kernel, add_kernel
from .nvrtc import compiled, multiprocessors

FLOAT = ir.DataType.FLOAT
_THREADS = 256
_LONGEST_SUM = 128  # in fp32. Longer ones would lose a variance that is small beside the mean


def place(model: ir.Model) -> None:
    replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if (norm := fitting_norm(node)) is None or not (is_marked(node) or _given_moments(norm.source)):
        return None
    image, (_, channels, *sizes) = norm.source, shape_of(norm.source)
    dtype = image.dtype
    assert dtype is not None
    if can_be_channels_last(image):
        scale, shift = scale_and_shift(edit, norm)
    else:  # it passes as a 2D image whose pixels are several of its own
        row = math.lcm(channels, 8)
        wide = edit.reshape(edit.channels_last(image), [1, math.prod(sizes) * channels // row, row])
        wide = edit.channels_first(wide)
        scale, shift = scale_and_shift(edit, norm, wide)
        image = edit.channels_first(edit.reshape(edit.channels_last(wide), [*sizes, channels]))
    scaled = edit.node("Mul", [edit.cast(image, FLOAT), scale], shape_of(image))
    return edit.cast(edit.node("Add", [scaled, shift], shape_of(image)), dtype)


def fitting_norm(node: ir.Node | None) -> NormNode | None:
    if (norm := normalisation(node)) is None or norm.source.dtype not in HALVES:
        return None
    row = math.lcm(len(norm.scale), 8)
    return norm if row <= 8 * _THREADS and math.prod(shape_of(norm.source)[1:]) % row == 0 else None


def scale_and_shift(edit: Editor, norm: NormNode, wide: ir.Value | None = None) -> list[ir.Value]:
    batch, channels, *sizes = shape_of(norm.source)
    moments = _given_moments(norm.source) or _moments(edit, wide or norm.source, channels)
    parts, members = shape_of(moments)[1], channels // norm.groups
    threads = min(1024, 32 << (parts * members // 256).bit_length())
    cubin = compiled(
        "affine",
        HALF='"f16"',
        THREADS=threads,
        PARTS=parts,
        CHANNELS=channels,
        MEMBERS=members,
        COUNT=members * math.prod(sizes),
        EPSILON=norm.epsilon,
    )
    weights = np.stack([norm.scale, norm.bias]).astype(np.float32).tobytes()
    outputs = [edit.value(FLOAT, [batch, channels, *[1] * len(sizes)]) for _ in range(2)]
    add_kernel(edit, Kernel("affine", (norm.groups, 1), threads, 0, cubin, weights), [moments], outputs)
    return outputs


def _given_moments(image: ir.Value) -> ir.Value | None:
    node = image.producer()
    return node.outputs[1] if node and node.op_type == "convolution" and shape_of(node.outputs[1])[1] else None


def _moments(edit: Editor, image: ir.Value, channels: int) -> ir.Value:
    batch, row, *sizes = shape_of(image)
    assert image.dtype is not None
    chunks, rows = row // 8, math.prod(sizes)
    lanes = _THREADS // chunks
    filling = 4 * multiprocessors() / (batch if isinstance(batch, int) else 1)
    blocks = math.ceil(max(min(filling, rows / lanes), rows / lanes / _LONGEST_SUM))
    cubin = compiled("moments", HALF=HALVES[image.dtype], CHUNKS=chunks, LANES=lanes, ROWS=rows, BLOCKS=blocks)
    moments = edit.value(FLOAT, [batch, blocks * row // channels, channels, 2])
    add_kernel(edit, Kernel("moments", (blocks, 1), chunks * lanes, 0, cubin), [image], [moments])
    return moments
