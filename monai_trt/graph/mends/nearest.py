"""Nearest resizing to a size. PyTorch reads the index floor(i * (in / out)), and ONNX Runtime floor(i / (out / in))."""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import shape_of

_PYTORCHS = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def _gathered(edit: Editor, node: ir.Node, x: ir.Value) -> ir.Value | None:
    sizes = node.inputs[3] if len(node.inputs) > 3 else None
    if sizes is None or any(node.attributes.get_string(name) != wanted for name, wanted in _PYTORCHS.items()):
        return None
    op, zero, one = edit.untyped, np.array(0, np.int64), np.array(1, np.int64)
    shape, result = op("Shape", x), None
    for axis in reversed(range(2, len(shape_of(x)))):  # the finest gather while an enlarged tensor is smallest
        old, new = (op("Gather", item, np.array(axis, np.int64)) for item in (shape, sizes))
        steps, before, after = (
            op("Cast", item, to=ir.DataType.FLOAT) for item in (op("Range", zero, new, one), old, new)
        )
        indices = op("Cast", op("Mul", steps, op("Div", before, after)), to=ir.DataType.INT64)
        result = op("Gather", result or x, op("Min", indices, op("Sub", old, one)), axis=axis)
    return result


MENDS = {"Resize": _gathered}
