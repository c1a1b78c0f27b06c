"""Sizes that classic TensorRT cannot take, found before a build that would fail late or obscurely."""

import math
from contextlib import suppress

import onnx_ir as ir

from monai_trt.errors import BuildError
from monai_trt.graph.sizes import shape_at
from monai_trt.options import Profile

MAX_ELEMENTS = 2**31 - 1


def check_convolution_sizes(model: ir.Model, profiles: tuple[Profile, ...]) -> None:
    convolutions = [node for node in model.graph.all_nodes() if node.op_type in ("Conv", "ConvTranspose")]
    tensors = [(node, value) for node in convolutions for value in (node.inputs[0], *node.outputs) if value]
    for profile in profiles or ({},):
        for node, value in tensors:
            with suppress(ValueError):  # a size that cannot be worked out is left to the builder
                if math.prod(shape := shape_at(value, model.graph, profile, corner=2)) > MAX_ELEMENTS:
                    raise BuildError(
                        f"Convolution {node.name!r} has a tensor of shape {shape}, past TensorRT's limit of 2**31 - 1 "
                        "elements. Use smaller tiles or batches, or TensorRT-RTX, which has no such limit."
                    )
