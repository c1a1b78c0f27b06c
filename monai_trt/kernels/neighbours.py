"""The nodes around a value that a kernel can take in."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, is_image, only_reader, shape_of
from monai_trt.graph.sizes import corners


class Activation(NamedTuple):
    """An activation. Kernels take its slope as an argument, since that of a PReLU is a weight."""

    name: str  # "identity", "leaky", "silu", "gelu", "elu", "hardswish", or "clip" from zero to the slope
    slope: float = 1


IDENTITY = Activation("identity")


def activation_after(value: ir.Value) -> tuple[ir.Value, Activation]:
    """Returns the result and the kind of an activation that alone reads the value, or the value and IDENTITY."""
    if (reader := only_reader(value)) and not reader.domain:
        attributes = reader.attributes
        match reader.op_type:
            case "Relu":
                return reader.outputs[0], Activation("leaky", 0)
            case "LeakyRelu":
                return reader.outputs[0], Activation("leaky", attributes.get_float("alpha", 0.01))
            case "Elu":
                return reader.outputs[0], Activation("elu", attributes.get_float("alpha", 1.0))
            case "HardSwish":
                return reader.outputs[0], Activation("hardswish")
            case "Clip" if len(bounds := _numbers(reader.inputs[1:])) == 2 and bounds[0] == 0 < bounds[1]:
                return reader.outputs[0], Activation("clip", bounds[1])
            case "Gelu" if attributes.get_string("approximate", "none") == "none":
                return reader.outputs[0], Activation("gelu")
    readers = {reader.op_type: reader for reader in value.consumers() if is_a(reader, "Sigmoid", "Mul")}
    is_private = len(readers) == len(value.uses()) == 2 and not value.is_graph_output()
    if is_private and only_reader(readers["Sigmoid"].outputs[0]) is readers["Mul"]:
        return readers["Mul"].outputs[0], Activation("silu")
    return value, IDENTITY


def _numbers(values: Sequence[ir.Value | None]) -> list[float]:
    return [float(tensor.numpy().item()) for tensor in map(constant, values) if tensor is not None]


def sum_after(image: ir.Value, *, per_channel: bool = False) -> tuple[ir.Value, ir.Value | None]:
    """The sum and what is added: another image, or with `per_channel` a value for each sample and channel."""
    if (reader := only_reader(image)) and is_a(reader, "Add"):
        (addend,) = (value for value in reader.inputs if value and value is not image)
        shapes = corners(image)  # two formulas may differ although the export has required them to be equal
        broadcast = [(*shape[:2], *[1] * len(shape[2:])) for shape in shapes]
        fits = corners(addend) == shapes or (per_channel and corners(addend) == broadcast)
        if shapes and fits and is_image(addend) and addend.dtype == image.dtype and constant(addend) is None:
            return reader.outputs[0], addend
    return image, None


def joined(image: ir.Value) -> tuple[ir.Value, ...]:
    """Returns the two images whose channels this one joins, or else the image itself."""
    node = image.producer()
    if node is None or not is_a(node, "Concat") or node.attributes.get_int("axis") not in (1, 1 - len(shape_of(image))):
        return (image,)
    parts = tuple(
        value for value in node.inputs if value and is_image(value) and corners(value) and constant(value) is None
    )
    return parts if len(node.inputs) == len(parts) == 2 and all(shape_of(part)[1] for part in parts) else (image,)
