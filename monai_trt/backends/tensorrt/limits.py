"""Nodes and sizes that TensorRT cannot take, found before a build that would fail late or obscurely."""

import math
from functools import cache

import onnx
import onnx_ir as ir

from monai_trt.backends.tensorrt.library import IS_RTX, LOG, release_of, require_start, trt
from monai_trt.errors import BuildError
from monai_trt.graph.matching import shape_of
from monai_trt.graph.sizes import corners, note_ranges
from monai_trt.options import Profile

MAX_ELEMENTS = 2**31 - 1

_MOST_SORTED = 3840
_SHORT = (ir.DataType.INT8, ir.DataType.INT16, ir.DataType.UINT16)


def lacks(node: ir.Node) -> bool:
    """Whether TensorRT cannot take this node.

    Integers of 8 and 16 bits can enter an engine, and bytes can leave it, but nothing computes with them.
    """
    if node.op_type in ("Cast", "Identity", "Shape"):
        return node.attributes.get_int("to") in _SHORT
    is_short = any(value.dtype in (*_SHORT, ir.DataType.UINT8) for value in filter(None, node.inputs))
    return is_short or node.op_type in _unknown_operators() or _lacks_settings(node)


def _lacks_settings(node: ir.Node) -> bool:
    attributes = node.attributes
    is_dilated, is_strided = (set(attributes.get_ints(name, [1])) != {1} for name in ("dilations", "strides"))
    match node.op_type:
        case "AveragePool" | "MaxPool":
            return is_dilated or any(indices.uses() for indices in node.outputs[1:])
        case "ConvTranspose":
            return is_dilated and is_strided
        case "GridSample":
            return not IS_RTX and release_of(trt) < (11, 2) and len(shape_of(node.inputs[0])) != 4
        case "NonZero":  # it needs a plugin, and then waits for the host
            return True
        case "Resize":
            return bool(attributes.get_int("antialias", 0))
        case "ScatterElements" | "ScatterND":
            return attributes.get_string("reduction", "none") != "none"
        case "TopK":
            sizes = shape_of(node.inputs[0])
            length = sizes[attributes.get_int("axis", -1)] if sizes else 0
            return not isinstance(length, int) or length > _MOST_SORTED
    return False


@cache
def _unknown_operators() -> set[str]:
    """Returns the operators that the parser lacks. Those on sequences are gone once constants are folded."""
    require_start(trt.Builder)
    builder = trt.Builder(LOG)
    network = builder.create_network()
    parser = trt.OnnxParser(network, LOG)
    names = {schema.name for schema in onnx.defs.get_all_schemas() if "Sequence" not in schema.name}
    unknown = {name for name in names if not parser.supports_operator(name)}
    del parser, network  # before their builder
    return unknown


def check_convolution_sizes(model: ir.Model, profiles: tuple[Profile, ...]) -> None:
    """Raises BuildError if a convolution's tensor can be too large for classic TensorRT."""
    convolutions = [node for node in model.graph.all_nodes() if node.op_type in ("Conv", "ConvTranspose")]
    tensors = [(node, value) for node in convolutions for value in (node.inputs[0], *node.outputs) if value]
    note_ranges(model.graph, profiles)
    for node, value in tensors:  # a size that cannot be worked out is left to the builder
        if math.prod(shape := max(corners(value), key=math.prod, default=())) > MAX_ELEMENTS:
            raise BuildError(
                f"Convolution {node.name!r} has a tensor of shape {shape}, past TensorRT's limit of 2**31 - 1 "
                "elements. Use smaller tiles or batches, or TensorRT-RTX, which has no such limit."
            )
