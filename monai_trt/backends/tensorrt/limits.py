"""Sizes that classic TensorRT cannot take, found before a build that would fail late or obscurely."""

import math

import onnx_ir as ir
import sympy

from ...errors import BuildError
from ...options import Profile

MAX_ELEMENTS = 2**31 - 1


def check_convolution_sizes(model: ir.Model, profiles: tuple[Profile, ...]) -> None:
    for profile in profiles or ({},):
        largest = {
            str(axis): size
            for value in model.graph.inputs
            if value.name in profile
            for axis, size in zip(value.shape or (), profile[value.name][2], strict=True)
        }
        for node in model.graph.all_nodes():
            for value in (node.inputs[0], node.outputs[0]) if node.op_type in ("Conv", "ConvTranspose") else ():
                shape = [_size(axis, largest) for axis in (value and value.shape) or ()]
                if math.prod(shape) > MAX_ELEMENTS:
                    raise BuildError(
                        f"Convolution {node.name!r} has a tensor of shape {shape}, past TensorRT's limit of 2**31 - 1 "
                        "elements. Use smaller tiles or batches, or TensorRT-RTX, which has no such limit."
                    )


def _size(axis: int | ir.SymbolicDim, symbols: dict[str, int]) -> int:
    """A size that cannot be worked out counts as 1, and is left to the builder."""
    try:
        return axis if isinstance(axis, int) else int(sympy.sympify(str(axis), locals=dict(symbols)))
    except (TypeError, ValueError):
        return 1
