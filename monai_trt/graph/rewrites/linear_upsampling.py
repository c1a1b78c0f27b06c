"""Linear doubling as weighted sums of neighbours, one axis at a time, which TensorRT runs faster than its Resize."""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import doubled, has_fixed_sizes, shape_of


def rewrite(model: ir.Model) -> int:
    """Replaces each linear doubling with slices and sums."""
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if (value := doubled(node, "linear")) is None or not has_fixed_sizes(value):
        return None
    for axis in reversed(range(2, len(shape_of(value)))):  # the finest interleave while the tensor is smallest
        value = double(edit, value, axis)
    return value


def double(edit: Editor, value: ir.Value, axis: int) -> ir.Value:
    """y[2i] = (3 x[i] + x[i - 1]) / 4 and y[2i + 1] = (3 x[i] + x[i + 1]) / 4, with the edges repeated."""
    shape, dtype = shape_of(value), (value.dtype or ir.DataType.FLOAT).numpy()
    before, size, after = shape[1:axis], shape[axis], shape[axis + 1 :]
    padded = edit.concat([edit.slice(value, {axis: (0, 1)}), value, edit.slice(value, {axis: (-1, None)})], axis)
    near = edit.node("Mul", [value, np.array(0.75, dtype)], shape)
    phases = []
    for bounds in [(0, -2), (2, None)]:
        far = edit.node("Mul", [edit.slice(padded, {axis: bounds}), np.array(0.25, dtype)], shape)
        phases.append(edit.reshape(edit.node("Add", [near, far], shape), [*before, size, 1, *after]))
    return edit.reshape(edit.concat(phases, axis + 1), [*before, 2 * size, *after])
