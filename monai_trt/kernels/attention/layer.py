"""An attention as the kernels see it: the tensors that they read and write, and how."""

from dataclasses import dataclass

import onnx_ir as ir

from monai_trt.graph.sizes import corners, usual_shape
from monai_trt.graph.strides import NoView, sizes_of
from monai_trt.kernels.attention.bias import Bias, bias_of, queries_of
from monai_trt.kernels.attention.geometry import MOST_VALUES, HeadGeometry, Sizes
from monai_trt.kernels.attention.operands import Source, count_heads, destination_of, shapes_of, source_of
from monai_trt.kernels.attention.pattern import AttentionNodes
from monai_trt.kernels.nodes import CHUNK
from monai_trt.options import Shape

_LARGEST_HEAD = 256


@dataclass(frozen=True)
class Layer:
    """An attention that a kernel can compute."""

    attention: AttentionNodes
    geometry: HeadGeometry
    sources: tuple[Source, Source, Source]
    destination: ir.Value
    bias: Bias
    for_distances: Source | None  # the queries that the distances multiply

    @property
    def dtype(self) -> ir.DataType:
        """The type of the operands and the result."""
        assert self.destination.dtype is not None
        return self.destination.dtype

    @property
    def scale(self) -> float:
        """What multiplies the products of the sources."""
        return self.attention.scale * self.sources[0].factor * self.sources[1].factor

    @property
    def sizes(self) -> Sizes:
        """The sizes of a usual call."""
        return self.geometry.sizes([shape_in_use(source) for source in self.sources])


def shape_in_use(source: Source) -> Shape:
    """Returns the usual shape of a source as a kernel gets it."""
    shape = usual_shape(source.value)
    return tuple(shape[axis] for axis in source.order) or shape


def layer_of(attention: AttentionNodes) -> Layer | None:
    """Returns the layer, or None if the kernels cannot take this attention over its whole range of sizes."""
    try:
        return _layer(attention) if _fits(attention) else None
    except NoView:
        return None


def _fits(attention: AttentionNodes) -> bool:
    operands = attention.query, attention.key, attention.value
    queries, keys, values = map(shapes_of, operands)
    outer = [[[shape[axis] for axis in order[:-2]] for shape in corners(value)] for value, order in operands]
    return (
        bool(queries and keys == values and corners(attention.result))
        and outer[0] == outer[1]  # neither is broadcast
        and outer[2] == [list(shape[:-2]) for shape in corners(attention.result)]
        and [shape[::2] for shape in queries] == [shape[::2] for shape in keys]
        and [shape[1] for shape in queries] == [shape[-2] for shape in corners(attention.result)]
        and all(min(shape) > 0 for shape in (*queries, *keys))
        and isinstance(size := sizes_of(attention.result)[-1], int)
        and size % CHUNK == 0
        and size <= _LARGEST_HEAD
        and attention.scale > 0
        and all(value.dtype == attention.result.dtype for value, _ in operands)
        and not (attention.terms and any(q[1] * k[1] >= MOST_VALUES for q, k in zip(queries, keys, strict=True)))
    )


def _layer(attention: AttentionNodes) -> Layer:
    heads, (*outer, queries, size) = count_heads(attention.value, attention.key), sizes_of(attention.result)
    query = source_of(attention.query, heads, may_scale=True, sets_the_grid=True)
    key, value = source_of(attention.key, heads, may_scale=True), source_of(attention.value, heads, may_scale=False)
    length = sizes_of(query.value)[query.order[0] if query.order else 0]
    destination, packing, axes = destination_of(attention.result, heads, length)
    geometry = HeadGeometry(heads, size, query.groups, query.packing, key.packing, value.packing, packing, axes)
    bias = bias_of(attention.terms, [*outer, queries, sizes_of(attention.key.value)[attention.key.order[-2]]])
    for_distances = None
    if bias.distances:
        if shapes_of(operand := queries_of(bias.distances[0])) != shapes_of(attention.query):
            raise NoView(operand.value.name)
        for_distances = source_of(operand, heads, may_scale=True, sets_the_grid=True)
    if bias.addend and not corners(bias.addend.value):
        raise NoView(bias.addend.value.name)
    return Layer(attention, geometry, (query, key, value), destination, bias, for_distances)
