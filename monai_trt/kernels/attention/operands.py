"""Finds the tensors that hold an attention's operands and its result, so that no reshape or transpose copies them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, only_reader, shape_of
from monai_trt.graph.sizes import corners
from monai_trt.graph.strides import RESHAPES, VIEWS, NoView, Size, Strides, product, quotient, sizes_of
from monai_trt.kernels.attention.geometry import MOST_VALUES, Axis, Packing
from monai_trt.kernels.attention.pattern import Operand, scaling
from monai_trt.kernels.nodes import CHUNK, LARGEST_GRID
from monai_trt.options import Shape


class Source(NamedTuple):
    """The tensor that holds an operand, but for a factor. With an `order`, the backend must first transpose it."""

    value: ir.Value
    packing: Packing
    factor: float = 1
    groups: int = 0  # as in `HeadGeometry`, or zero if it is no constant
    order: tuple[int, ...] = ()


def shapes_of(operand: Operand) -> list[Shape]:
    """Returns (pairs of a sample and a head, tokens, channels) at each corner."""
    ordered = ([shape[axis] for axis in operand.order] for shape in corners(operand.value))
    return [(math.prod(shape[:-2]), *shape[-2:]) for shape in ordered]


def count_heads(*operands: Operand) -> int:
    """Returns how many heads a sample has. Their axis may have been merged with the samples' on the way."""
    for operand in operands:
        for _, strides, _ in _views(operand, may_scale=True):
            with suppress(NoView):
                *outer, tokens, size = strides.sizes
                runs, rows, _ = strides.reshaped([product(*outer), tokens, size]).axes
                is_fixed = runs and rows and all(isinstance(each, int) for each in (*runs[-1], rows[0][1]))
                if is_fixed and runs[-1][1] < rows[0][1]:  # they lie side by side within a token
                    return runs[-1][0]
    value, order = operands[0]
    heads = shape_of(value)[order[-3]]
    return heads if len(order) > 3 and isinstance(heads, int) else 1


def source_of(operand: Operand, heads: int, *, may_scale: bool, sets_the_grid: bool = False) -> Source:
    """Returns the earliest tensor that a kernel can read an operand from. Raises NoView if there is none."""
    for source in _sources(operand, heads, may_scale):
        shapes = [[shape[axis] for axis in source.order] or shape for shape in corners(source.value)]
        width = source.packing.width or heads * shapes_of(operand)[0][2]
        is_small = all(tokens * width < MOST_VALUES for _, tokens, _ in shapes_of(operand))
        fits_the_grid = 0 < source.groups <= LARGEST_GRID and all(shape[0] <= LARGEST_GRID for shape in shapes)
        if shapes and is_small and constant(source.value) is None and (fits_the_grid or not sets_the_grid):
            return source
    raise NoView(operand.value.name)


def _sources(operand: Operand, heads: int, may_scale: bool) -> Iterator[Source]:
    for value, strides, factor in _views(operand, may_scale):
        with suppress(NoView):
            groups = quotient(product(*strides.sizes[:-2]), sizes_of(value)[0])
            packing = _packing(strides, heads, product(*sizes_of(value)))
            yield Source(value, packing, factor, groups if isinstance(groups, int) else 0)
    value, order = operand
    inner = [shape_of(value)[axis] for axis in order[1:-2]]
    groups = math.prod(inner) if all(isinstance(size, int) for size in inner) else 0
    yield Source(value, Packing(), 1, groups, () if list(order) == sorted(order) else order)


def _views(operand: Operand, may_scale: bool) -> Iterator[tuple[ir.Value, Strides, float]]:
    """Each value of which the operand is a view, the earliest first, with its strides there and its factor."""
    path, factors = [operand.value], [1.0]
    while node := path[0].producer():
        step = (node.inputs[0], 1) if is_a(node, *VIEWS) else scaling(node) if may_scale else None
        if not step or not step[0]:
            break
        path, factors = [step[0], *path], [step[1] * factors[0], *factors]
    for index, value in enumerate(path):
        with suppress(NoView):
            yield value, Strides.along(path[index:]).transposed(operand.order), factors[index]


def _packing(strides: Strides, heads: int, elements: Size) -> Packing:
    """The packing that has these strides in a tensor of so many elements. Raises NoView."""
    *outer, tokens, size = strides.sizes
    if (samples := quotient(product(*outer), heads)) is None:
        raise NoView(strides)
    strides = strides.reshaped([samples, heads, tokens, size])
    sample, head, token, channel = map(strides.stride, range(4))
    if channel == 1 and sample in (None, quotient(elements, samples)):
        is_dense = elements == product(samples, heads, tokens, size)
        if is_dense and token in (None, size) and head in (None, product(tokens, size)):
            return Packing()
        steps: list[Size] = [token, head or 0, strides.offset]
        is_aligned = all(isinstance(step, int) and step % CHUNK == 0 for step in steps)  # for loads of 16 bytes
        if is_aligned and elements == product(samples, tokens, token):
            return Packing(*steps)
    raise NoView(strides)


def destination_of(result: ir.Value, heads: int, length: Size) -> tuple[ir.Value, Packing, tuple[Axis, ...]]:
    """Returns the last view of a result that a kernel can write, which usually has the heads merged.

    `length` is the first size of the queries' tensor. Raises NoView if not even the result's shape follows from it.
    """
    path = [result]
    while (reader := only_reader(path[-1])) and is_a(reader, "Transpose", *RESHAPES):
        path.append(reader.outputs[0])
    *outer, queries, size = sizes_of(result)
    if (samples := quotient(product(*outer), heads)) is None:
        raise NoView(result.name)
    dense = Strides.along([result])
    merged = dense.reshaped([samples, queries, heads, size]).transposed([0, 2, 1, 3])
    for end in range(len(path), 0, -1):
        for packing, strides in ((Packing(heads * size, size), merged), (Packing(), dense)):
            with suppress(NoView):
                strides = strides.reshaped(sizes_of(result))
                for value in path[1:end]:
                    strides = strides.after(value)
                sizes = sizes_of(last := path[end - 1])
                if strides.reshaped(sizes) == Strides.along([last]):
                    return last, packing, tuple(_axis(each, length, queries) for each in sizes)
    raise NoView(result.name)


def _axis(size: Size, length: Size, queries: Size) -> Axis:
    for by_length, by_queries in ((False, False), (True, False), (False, True), (True, True)):
        if isinstance(factor := quotient(size, product(*[length] * by_length, *[queries] * by_queries)), int):
            return Axis(factor, by_length, by_queries)
    raise NoView(size)
