"""A variant as nodes of a graph: its kernel, and a second one if its sums are split."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import onnx_ir as ir

from monai_trt.kernels.convolution import tiled
from monai_trt.kernels.convolution.fusion import Region
from monai_trt.kernels.convolution.variant import Variant
from monai_trt.kernels.nodes import kernel_node
from monai_trt.options import Shape

NewValue = Callable[[ir.DataType | None, Sequence[Any]], ir.Value]


def alone(region: Region, variant: Variant, shape: Shape) -> list[ir.Node]:
    """Returns the nodes on values of their own, for timing. `shape` is the source's."""
    fusion, names, (batch, _, *axes) = variant.fusion, count(), shape
    result = [batch, fusion.geometry.outputs, *fusion.geometry.sizes(shape).result[-len(axes) :]]

    def new(dtype: ir.DataType | None, shape: Sequence[Any]) -> ir.Value:
        return ir.val(f"value_{next(names)}", dtype, ir.Shape(shape))

    sources = [new(fusion.dtype, [batch, share, *axes]) if share else None for share in fusion.shares]
    affine = [new(ir.DataType.FLOAT, [batch, fusion.geometry.inputs]) if fusion.before else None for _ in range(2)]
    added = [*result[:2], *[1] * len(axes)] if fusion.broadcasts else result
    return kernel_nodes(region, variant, [*sources, *affine, fusion.last and new(fusion.dtype, added)], result, new)


def kernel_nodes(
    region: Region, variant: Variant, operands: list[Any], shape: list[Any], new: NewValue
) -> list[ir.Node]:
    """Returns a variant's nodes on these operands. The last gives a result of this shape, and its moments."""
    fusion, nodes, (batch, outputs, *sizes) = variant.fusion, [], shape
    if variant.is_split:
        shares = new(ir.DataType.FLOAT, [batch, None, *sizes])
        unused = new(ir.DataType.FLOAT, [batch, 0])
        nodes.append(kernel_node(variant.kernel(region), [*operands[:4], None], [shares, unused]))
        variant, operands = tiled.Finish.of(variant), [shares, None, None, None, operands[4]]
    moments = new(ir.DataType.FLOAT, [batch, None if fusion.gives_moments else 0, outputs, 2])
    return [*nodes, kernel_node(variant.kernel(region), operands, [new(fusion.dtype, shape), moments])]
