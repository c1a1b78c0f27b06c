"""Attention gives zeros for a query from which the mask hides every key. A softmax gives NaN there, or the average."""

import math
from typing import Any

import onnx_ir as ir
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from monai_trt.export.operators.opsets import Translations, aten, op, op23


def translations(opset: int) -> Translations:
    """Returns the translation of attention, which is one node from opset 23 on where the shapes allow it."""

    def attention(*args: Any, **kwargs: Any) -> Any:  # the exporter warns about a partial
        return _attention(opset >= 23, *args, **kwargs)

    return {aten.scaled_dot_product_attention.default: attention}


def _attention(
    has_node: bool,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if all(len(item.shape) == len(query.shape) for item in (key, value)) and len(query.shape) < 4:
        # The node and the usual translation take four axes. With grouped queries, a first of three is the heads.
        axis = 0 if enable_gqa else len(query.shape) - 2
        has_outer_axes = attn_mask is not None and len(attn_mask.shape) == len(query.shape)
        query, key, value = (_unsqueezed(item, axis) for item in (query, key, value))
        mask = _unsqueezed(attn_mask, axis) if has_outer_axes else attn_mask
        result = _attention(has_node, query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)
        return op.Squeeze(result, [axis])
    fits_node = all(len(item.shape) == 4 for item in (query, key, value)) and not dropout_p
    if has_node and fits_node and (enable_gqa or query.shape[1] == key.shape[1] == value.shape[1]):
        result, *_ = op23.Attention(query, key, value, attn_mask, scale=scale, is_causal=is_causal)
    elif len(query.shape) > 4 and not (dropout_p or is_causal or enable_gqa) and isinstance(query.shape[-1], int):
        result = _spelled_out(query, key, value, attn_mask, query.shape[-1] ** -0.5 if scale is None else scale)
    else:
        result = aten_scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
    return result if attn_mask is None else op.Where(_hides_every_key(attn_mask), op.CastLike(0.0, query), result)


def _spelled_out(query: Any, key: Any, value: Any, mask: Any, scale: float) -> Any:
    *outer, tokens, channels = range(len(key.shape))
    scores = op.MatMul(op.Mul(query, op.CastLike(scale, query)), op.Transpose(key, perm=[*outer, channels, tokens]))
    if mask is not None and mask.dtype == ir.DataType.BOOL:
        scores = op.Where(mask, scores, op.CastLike(-math.inf, query))
    elif mask is not None:
        scores = op.Add(scores, mask)
    return op.MatMul(op.Softmax(scores, axis=-1), value)


def _unsqueezed(tensor: Any, axis: int) -> Any:
    """The tensor with one more axis, and with the type and shape that a translation reads."""
    result = op.Unsqueeze(tensor, [axis])
    result.dtype, result.shape = tensor.dtype, ir.Shape([*tensor.shape[:axis], 1, *tensor.shape[axis:]])
    return result


def _hides_every_key(mask: Any) -> Any:
    hidden = 0.0 if mask.dtype == ir.DataType.BOOL else -math.inf
    return op.Equal(op.ReduceMax(op.Cast(mask, to=ir.DataType.FLOAT), [-1]), op.Constant(value_float=hidden))
