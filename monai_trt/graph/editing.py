"""Replaces nodes. Every new value has its type and shape, which the lowering of precision and the size checks read."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import shape_of


class Editor:
    """Adds nodes in front of the one that they replace. A result has the type of its node's first input."""

    def __init__(self, graph: ir.Graph, replaced: ir.Node) -> None:
        self._graph, self._replaced = graph, replaced
        numbers = graph.meta.setdefault("edits", count())  # a replacement inherits a name, and may be replaced in turn
        self._names = (f"{replaced.outputs[0].name}/{index}" for index in numbers)

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | np.ndarray | None], shape: Sequence[Any], **attributes: Any
    ) -> ir.Value:
        """Adds a node, and returns its result, which has this shape. Arrays among the inputs become constants."""
        values = [self.constant(item) if isinstance(item, np.ndarray) else item for item in inputs]
        result = self.value(values[0].dtype if values[0] else None, shape)
        self.insert(ir.node(op_type, values, attributes, outputs=[result], name=result.name))
        return result

    def untyped(self, op_type: str, *inputs: ir.Value | np.ndarray | None, **attributes: Any) -> ir.Value:
        """Adds a node without a type or a shape, for a graph that goes straight to a backend, which infers them."""
        result = self.node(op_type, inputs, (), **attributes)
        result.type = result.shape = None
        return result

    def value(self, dtype: ir.DataType | None, shape: Sequence[Any]) -> ir.Value:
        """Returns a value with a new name, for a node's output."""
        return ir.val(next(self._names), dtype, ir.Shape(shape))

    def insert(self, node: ir.Node) -> None:
        """Adds a finished node, with the metadata of the replaced one."""
        node.metadata_props.update(self._replaced.metadata_props)
        self._graph.insert_before(self._replaced, node)

    def replace_with(self, value: ir.Value) -> None:
        """Removes the replaced node, and gives `value` the name and the readers of its output."""
        value.name = self._replaced.outputs[0].name
        value.metadata_props.update(self._replaced.outputs[0].metadata_props)
        ir.convenience.replace_all_uses_with(self._replaced.outputs[0], value, replace_graph_outputs=True)
        self._graph.remove(self._replaced, safe=True)

    def constant(self, array: np.ndarray) -> ir.Value:
        """Adds an array as an initializer."""
        tensor = ir.tensor(np.asarray(array, order="C"), name=next(self._names))
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape))
        value.const_value = tensor
        self._graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Returns the value in another type."""
        result = self.node("Cast", [value], shape_of(value), to=int(dtype))
        result.dtype = dtype
        return result

    def pad(self, value: ir.Value, axis: int, count: int, filling: float = 0) -> ir.Value:
        """Returns the value with `count` more items at the end of the axis."""
        assert value.dtype is not None
        shape, after = shape_of(value), [0] * len(shape_of(value))
        shape[axis], after[axis] = shape[axis] + count, count
        widths = integers([0] * len(shape) + after)
        return self.node("Pad", [value, widths, np.array(filling, value.dtype.numpy())], shape)

    def sizes(self, value: ir.Value, **bounds: int) -> ir.Value:
        """Returns a value's sizes at run time, from the axis `start` to the axis `end` if those are given."""
        axes = shape_of(value)[bounds.get("start") : bounds.get("end")]
        result = self.node("Shape", [value], [len(axes)], **bounds)
        result.dtype = ir.DataType.INT64
        return result

    def reshape(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        """Returns the value with `sizes` after its batch, which is kept as it is and so may be dynamic."""
        return self.node("Reshape", [value, integers([0, *sizes])], [shape_of(value)[0], *sizes])

    def slice(self, value: ir.Value, bounds: dict[int, tuple[int, int | None]]) -> ir.Value:
        """Returns a slice. `bounds` holds a start and a stop, as in Python, for each axis that is cut."""
        shape = shape_of(value)
        spans = {axis: range(shape[axis])[start:stop] for axis, (start, stop) in bounds.items()}
        starts, stops = [span.start for span in spans.values()], [span.stop for span in spans.values()]
        shape = [len(spans[axis]) if axis in spans else size for axis, size in enumerate(shape)]
        return self.node("Slice", [value, integers(starts), integers(stops), integers(list(spans))], shape)

    def concat(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        """Returns the values joined along an axis of fixed size."""
        shape = shape_of(values[0])
        shape[axis] = sum(shape_of(value)[axis] for value in values)
        return self.node("Concat", values, shape, axis=axis)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        """Returns the value with its axes in this order."""
        shape = shape_of(value)
        order = [axis % len(shape) for axis in order]
        return self.node("Transpose", [value], [shape[axis] for axis in order], perm=order)

    def sum(self, terms: Sequence[ir.Value]) -> ir.Value:
        """Returns the sum of the terms, which has the shape of the first."""
        return reduce(lambda total, term: self.node("Add", [total, term], shape_of(total)), terms)

    def biased(self, value: ir.Value, bias: np.ndarray | None) -> ir.Value:
        """Returns the value plus a bias for each channel, if there is one."""
        shape = shape_of(value)
        return value if bias is None else self.node("Add", [value, bias.reshape(-1, *[1] * len(shape[2:]))], shape)

    def convolution(
        self, source: ir.Value, weight: np.ndarray, bias: np.ndarray | None, padding: Sequence[int]
    ) -> ir.Value:
        """Returns a convolution with stride 1, and with the same padding on both sides."""
        batch, _, *sizes = shape_of(source)
        sizes = [size + 2 * pad - taps + 1 for size, pad, taps in zip(sizes, padding, weight.shape[2:], strict=True)]
        weights = [weight] if bias is None else [weight, bias]
        return self.node("Conv", [source, *weights], [batch, len(weight), *sizes], pads=[*padding] * 2)


def integers(values: Sequence[int]) -> np.ndarray:
    """Returns the values as the int64 array that ONNX wants for axes and sizes."""
    return np.array(values, np.int64)


def replace_nodes(model: ir.Model, replacement: Callable[[Editor, ir.Node], ir.Value | None]) -> int:
    """Replaces each node for which `replacement` returns an equal value and not None. Returns how many."""
    changed = 0
    for node in list(model.graph):
        edit = Editor(model.graph, node)
        if (value := replacement(edit, node)) is not None:
            edit.replace_with(value)
            changed += 1
    return changed
