"""The nodes after a value that a kernel can take in. Nothing else may read what they read."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, only_reader, shape_of


@dataclass(frozen=True)
class Activation:
    result: ir.Value
    slope: float = 1  # of a leaky ReLU
    silu: bool = False


def activation_after(value: ir.Value) -> Activation:
    """The identity if there is none."""
    if (reader := only_reader(value)) and is_a(reader, "Relu", "LeakyRelu"):
        slope = reader.attributes.get_float("alpha", 0.01) if reader.op_type == "LeakyRelu" else 0
        return Activation(reader.outputs[0], slope)
    readers = {reader.op_type: reader for reader in value.consumers() if is_a(reader, "Sigmoid", "Mul")}
    is_private = len(readers) == len(value.uses()) == 2 and not value.is_graph_output()
    if is_private and only_reader(readers["Sigmoid"].outputs[0]) is readers["Mul"]:
        return Activation(readers["Mul"].outputs[0], silu=True)
    return Activation(value)


class Curve(NamedTuple):
    """An activation of the tiled kernels, which know more of them. The default is the identity."""

    name: str = "leaky"  # or "silu", "gelu" or "elu"
    slope: float = 1


def curve_after(value: ir.Value) -> tuple[ir.Value, Curve]:
    """Its result, and itself."""
    reader = only_reader(value)
    if reader and is_a(reader, "Gelu") and reader.attributes.get_string("approximate", "none") == "none":
        return reader.outputs[0], Curve("gelu")
    if reader and is_a(reader, "Elu"):
        return reader.outputs[0], Curve("elu", reader.attributes.get_float("alpha", 1.0))
    activation = activation_after(value)
    return activation.result, Curve("silu" if activation.silu else "leaky", activation.slope)


def sum_after(image: ir.Value, *, per_channel: bool = False) -> tuple[ir.Value, ir.Value | None]:
    """The sum and what is added: another image, or with `per_channel` a value for each sample and channel."""
    if (reader := only_reader(image)) and is_a(reader, "Add"):
        (addend,) = (value for value in reader.inputs if value and value is not image)
        shape = shape_of(image)
        fits = shape_of(addend) == shape or (per_channel and shape_of(addend) == [*shape[:2], *[1] * len(shape[2:])])
        named = shape[0] != ir.SymbolicDim(None)  # two unnamed sizes compare equal, and may differ
        if fits and named and addend.dtype == image.dtype and constant(addend) is None:
            return reader.outputs[0], addend
    return image, None
