"""Replaces nodes. Every new value has its type and shape, which the lowering of precision and the size checks read."""

from collections.abc import Callable, Sequence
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
        tensor = ir.tensor(array, name=next(self._names))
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
