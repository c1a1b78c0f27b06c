"""Puts our kernel or cuBLAS in the place of a linear layer and of what follows it."""

from dataclasses import replace

import onnx_ir as ir

from monai_trt.graph.matching import shape_of, to_image, to_tokens
from monai_trt.kernels.linear import settings
from monai_trt.kernels.linear.layer import Linear
from monai_trt.kernels.linear.settings import EPILOGUE, Variant
from monai_trt.kernels.nodes import add_kernel, editor_at
from monai_trt.kernels.tokens import is_from_a_kernel


def put(layer: Linear, tile: Variant) -> None:
    """Replaces the layer. After cuBLAS, a sum is left to the norm that reads it."""
    is_cublas = tile == EPILOGUE
    if is_cublas and layer.sum and layer.is_summed_in_a_norm and is_from_a_kernel(layer.sum.addend):
        layer = replace(layer, sum=None)
    edit, shape, dtype = editor_at(layer.result), shape_of(layer.activated), layer.source.dtype
    value: ir.Value = layer.source
    if is_cublas:
        value = edit.value(dtype, [*shape[:-1], layer.columns])
        add_kernel(edit, settings.operator(layer), [layer.source], [value])
    if not is_cublas or layer.sum or layer.is_activated:
        addend = layer.sum.addend if layer.sum else None
        if addend and layer.adds_images:
            addend = edit.transpose(addend, to_tokens(len(shape_of(addend))))
        operands, value = [value, addend], edit.value(dtype, shape_of(addend) or shape)
        add_kernel(edit, settings.kernel(layer, tile), operands, [value])
    edit.replace_with(edit.transpose(value, to_image(len(shape_of(value)))) if layer.adds_images else value)
