"""Finds the layer norms and RMS norms that suit the kernels, and puts those in their place."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, readers_past_casts, shape_of
from monai_trt.graph.residuals import NORMS
from monai_trt.graph.sizes import corners
from monai_trt.kernels import triton_compiler
from monai_trt.kernels.nodes import HALVES, MOST_VOXELS, Kernel, add_kernel, editor_at
from monai_trt.kernels.sizing import Launch, Shapes, Sizing, require
from monai_trt.kernels.tokens import (
    ScaledSum,
    after_narrowing,
    are_tokens,
    before_widening,
    is_from_a_kernel,
    sums_giving,
)

_TILE, _WIDEST = 4096, 8192  # values of a program, and of a token


@dataclass(frozen=True)
class LayerNorm:
    """A norm over the channels of each token. Its source has the result's type, or is in fp32."""

    source: ir.Value
    result: ir.Value
    scale: np.ndarray
    bias: np.ndarray
    epsilon: float
    centres: bool  # False for an RMS norm


@dataclass(frozen=True)
class OverTokens(Sizing):
    """The launches of both kernels, which give as many tensors as they take."""

    width: int
    rows: int
    warps: int

    def launch(self, shapes: Shapes) -> Launch:
        *axes, width = shapes[0]
        tokens = math.prod(axes)
        require(width == self.width and shapes[0] == shapes[-1] and tokens <= MOST_VOXELS, shapes)
        return Launch((-(-tokens // self.rows), 1, 1), 32 * self.warps, {"tokens": tokens, "width": width}, [*shapes])


def layer_norm_of(node: ir.Node) -> LayerNorm | None:
    """Returns a node's norm, or None unless it is over the last axis of tokens, and has constant weights."""
    if not is_a(node, *NORMS) or node.inputs[0] is None:
        return None
    source, result = before_widening(node.inputs[0]), after_narrowing(node.outputs[0])
    shape, given = shape_of(source), [constant(value) for value in node.inputs[1:] if value]
    fits = (
        are_tokens(result)
        and source.dtype in (result.dtype, ir.DataType.FLOAT)
        and (corners(source), constant(source)) == (corners(result), None)
        and shape[-1] <= _WIDEST
        and node.attributes.get_int("axis", -1) in (-1, len(shape) - 1)
        and all(tensor is not None and tensor.shape.numpy() == (shape[-1],) for tensor in given)
        and not any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:])
    )
    if not fits:
        return None
    scale, bias, *_ = *(tensor.numpy() for tensor in given if tensor is not None), np.zeros(shape[-1])
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    return LayerNorm(source, result, scale, bias, epsilon, is_a(node, "LayerNormalization"))


def has_a_norm(value: ir.Value) -> bool:
    """Whether a norm that suits the kernels reads this value."""
    return any(norm and norm.source is value for norm in map(layer_norm_of, readers_past_casts(value)))


def kernel(norm: LayerNorm, total: ScaledSum | None = None) -> Kernel:
    """Returns the norm's kernel. With the sum before it, it takes a term and an addend, and also gives that sum."""
    width, scale = len(norm.scale), total.scale if total else None
    columns = max(1 << (width - 1).bit_length(), 128)
    sizing = OverTokens(width, max(_TILE // columns, 1), 4 if columns <= _TILE else 8)
    function, tensors = "layer_norm", {"source": norm.source, "result": norm.result}
    if total:
        function = "sum_and_norm"
        tensors = {"source": total.term, "addend": total.addend, "result": norm.result, "total": norm.source}
    arguments = {name: f"*{HALVES.get(value.dtype, 'fp32')}" for name, value in tensors.items()}
    arguments |= {"weights": "*fp32", "epsilon": "fp32"}
    constants = {"rows": sizing.rows, "columns": columns, "centres": norm.centres}
    code = triton_compiler.compiled("layer_norm", function, arguments, ("tokens", "width"), constants, sizing.warps, 1)
    rows = [row.astype(np.float32) for row in (norm.scale, norm.bias, scale) if row is not None]
    weights = np.pad(rows, [(0, 0), (0, columns - width)]).tobytes
    return Kernel(function, sizing, code, weights, (norm.epsilon,), channels_last=False)


def wide_sum(norm: LayerNorm) -> ScaledSum | None:
    """Returns the sum in fp32 that gives a norm's source, which no linear layer takes in."""
    return next(sums_giving(norm.source), None) if norm.source.dtype == ir.DataType.FLOAT else None


def put(norm: LayerNorm) -> None:
    """Replaces the norm, with the sum before it, unless the backend can fuse that with one of its operands."""
    total = next(filter(_follows_kernels, sums_giving(norm.source)), None)
    edit = editor_at(norm.source if total else norm.result)
    results = [
        edit.value(each.dtype, shape_of(norm.source)) for each in (norm.result, norm.source)[: 2 if total else 1]
    ]
    add_kernel(edit, kernel(norm, total), [total.term, total.addend] if total else [norm.source], results)
    if total:
        editor_at(norm.result).replace_with(results[0])
    edit.replace_with(results[-1])


def _follows_kernels(total: ScaledSum) -> bool:
    return is_from_a_kernel(total.term) and (total.result.dtype == ir.DataType.FLOAT or is_from_a_kernel(total.addend))
