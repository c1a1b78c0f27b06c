"""Replaces nodes. Every new value has its type and shape, which the lowering of precision and the size checks read."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from .matching import shape_of


class Editor:
    """Adds fp32 nodes in front of the one that they replace."""

    def __init__(self, graph: ir.Graph, replaced: ir.Node) -> None:
        self._graph, self._replaced = graph, replaced
        self._names = (f"{replaced.outputs[0].name}/{index}" for index in count())

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | np.ndarray | None], shape: Sequence[Any], **attributes: Any
    ) -> ir.Value:
        values = [self.constant(item) if isinstance(item, np.ndarray) else item for item in inputs]
        result = ir.Value(name=next(self._names), type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(shape))
        node = ir.node(op_type, values, attributes, outputs=[result], name=result.name)
        node.metadata_props.update(self._replaced.metadata_props)
        self._graph.insert_before(self._replaced, node)
        return result

    def constant(self, array: np.ndarray) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, order="C"), name=next(self._names))
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape))
        value.const_value = tensor
        self._graph.register_initializer(value)
        return value

    def reshape(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        """`sizes` follow the batch, which is kept as it is and so may be dynamic."""
        return self.node("Reshape", [value, integers([0, *sizes])], [shape_of(value)[0], *sizes])

    def slice(self, value: ir.Value, bounds: dict[int, tuple[int, int | None]]) -> ir.Value:
        """`bounds` holds a start and a stop, as in Python, for each axis that is cut."""
        shape = shape_of(value)
        spans = {axis: range(shape[axis])[start:stop] for axis, (start, stop) in bounds.items()}
        starts, stops = [span.start for span in spans.values()], [span.stop for span in spans.values()]
        shape = [len(spans[axis]) if axis in spans else size for axis, size in enumerate(shape)]
        return self.node("Slice", [value, integers(starts), integers(stops), integers(list(spans))], shape)

    def concat(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        shape = shape_of(values[0])
        shape[axis] = sum(shape_of(value)[axis] for value in values)
        return self.node("Concat", values, shape, axis=axis)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        shape = shape_of(value)
        order = [axis % len(shape) for axis in order]
        return self.node("Transpose", [value], [shape[axis] for axis in order], perm=order)

    def channels_last(self, value: ir.Value) -> ir.Value:
        return self.transpose(value, [0, *range(2, len(shape_of(value))), 1])

    def channels_first(self, value: ir.Value) -> ir.Value:
        return self.transpose(value, [0, -1, *range(1, len(shape_of(value)) - 1)])

    def sum(self, terms: Sequence[ir.Value]) -> ir.Value:
        return reduce(lambda total, term: self.node("Add", [total, term], shape_of(total)), terms)

    def biased(self, value: ir.Value, bias: np.ndarray | None) -> ir.Value:
        shape = shape_of(value)
        return value if bias is None else self.node("Add", [value, bias.reshape(-1, *[1] * len(shape[2:]))], shape)

    def convolution(
        self,
        source: ir.Value,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        strides: Sequence[int] = (),
        padding: tuple[int, int] = (1, 1),
    ) -> ir.Value:
        """`padding` is the zeros before and after each axis."""
        batch, _, *sizes = shape_of(source)
        kernel, strides = weight.shape[2:], strides or [1] * len(sizes)
        sizes = [
            (size + sum(padding) - taps) // stride + 1
            for size, taps, stride in zip(sizes, kernel, strides, strict=True)
        ]
        pads = [side for side in padding for _ in sizes]
        weights = [weight] if bias is None else [weight, bias]
        return self.node("Conv", [source, *weights], [batch, len(weight), *sizes], pads=pads, strides=strides)


def integers(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int64)


def replace_nodes(model: ir.Model, replacement: Callable[[Editor, ir.Node], ir.Value | None]) -> int:
    """Offers each node to `replacement`, which returns an equal of its output, or None to leave it."""
    changed = 0
    for node in list(model.graph):
        if (value := replacement(Editor(model.graph, node), node)) is not None:
            value.name = node.outputs[0].name
            ir.convenience.replace_all_uses_with(node.outputs[0], value, replace_graph_outputs=True)
            model.graph.remove(node, safe=True)
            changed += 1
    return changed
