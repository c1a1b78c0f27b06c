"""ONNX Runtime's sigmoid and ELUs are right to 1e-7 of 1, which leaves a small result no digits."""

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor

_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _number(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def _sigmoid(edit: Editor, node: ir.Node, x: ir.Value) -> ir.Value:
    op = edit.untyped
    return op("Reciprocal", op("Add", op("Exp", op("Neg", x)), _number(1)))


def _elu(edit: Editor, node: ir.Node, x: ir.Value) -> ir.Value:
    """exp(x) - 1 = tanh(x / 2) (exp(x) + 1), in which nothing cancels."""
    op, is_selu = edit.untyped, node.op_type == "Selu"
    alpha = node.attributes.get_float("alpha", _SELU_ALPHA if is_selu else 1.0)
    negative = op("Min", x, _number(0))
    if node.op_type == "Celu":
        negative = op("Div", negative, _number(alpha))
    expm1 = op("Mul", op("Tanh", op("Mul", negative, _number(0.5))), op("Add", op("Exp", negative), _number(1)))
    result = op("Add", op("Relu", x), op("Mul", expm1, _number(alpha)))
    return op("Mul", result, _number(node.attributes.get_float("gamma", _SELU_GAMMA))) if is_selu else result


MENDS = {"Sigmoid": _sigmoid, "Celu": _elu, "Elu": _elu, "Selu": _elu}
