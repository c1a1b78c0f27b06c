"""A squeeze-and-excitation, which scales each channel as a norm does, by a function of all channels' means."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, is_marked, shape_of
from monai_trt.graph.sizes import corners
from monai_trt.graph.strides import RESHAPES
from monai_trt.kernels import nvrtc
from monai_trt.kernels.neighbours import Activation, activation_after
from monai_trt.kernels.nodes import HALVES, Kernel
from monai_trt.kernels.norm.halves import is_spatial_mean, suits_norms
from monai_trt.kernels.sizing import Launch, Shapes, Sizing
from monai_trt.kernels.tokens import for_each_channel

_THREADS = 1024
_MOST_HIDDEN = 512  # one block reads both matrices


class _Dense(NamedTuple):
    """A layer on one vector for each sample."""

    node: ir.Node
    matrix: np.ndarray  # [output][input]
    bias: np.ndarray
    result: ir.Value


class Excitation(NamedTuple):
    """result = source * gate(second(activation(first(mean(source)))))"""

    source: ir.Value
    first: _Dense
    activation: Activation
    second: _Dense
    gate: ir.Node  # a sigmoid or a hard one
    result: ir.Value


@dataclass(frozen=True)
class OverSamples(Sizing):
    """The launches of excitation.cu. Its second input is the image, of which only the size counts."""

    def launch(self, shapes: Shapes) -> Launch:
        moments, (batch, channels, *sizes) = shapes
        return Launch((1, 1), _THREADS, {"partials": moments[1], "voxels": math.prod(sizes)}, [(batch, channels)] * 2)


def excitation_of(image: ir.Value) -> Excitation | None:
    """Returns the excitation that scales this image, if it has one that suits the kernel."""
    readers = [each for node in image.consumers() if is_a(node, "Cast") for each in node.successors()]
    mean = next(filter(is_spatial_mean, readers), None)
    if mean is None or not suits_norms(image) or not (first := _dense_after(mean.outputs[0], image)):
        return None
    hidden, activation = activation_after(first.result)
    second = _dense_after(hidden, image)
    gate = _reader(_reshaped(second.result)) if second and len(first.matrix) <= _MOST_HIDDEN else None
    if second is None or gate is None or not is_a(gate, "Sigmoid", "HardSigmoid"):
        return None
    factor, (_, channels, *sizes) = _reshaped(gate.outputs[0]), shape_of(image)
    if not _has_vectors(factor, image, channels, len(sizes)):
        return None
    if (reader := _reader(factor)) and is_a(reader, "Expand"):
        factor = reader.outputs[0]
    product = _reader(factor)
    if product is None or not is_a(product, "Mul") or {*product.inputs} != {image, factor}:
        return None
    result = product.outputs[0]
    return Excitation(image, first, activation, second, gate, result) if corners(result) == corners(image) else None


def excitation_at(node: ir.Node | None) -> Excitation | None:
    """Returns the excitation whose last product this node is."""
    if node is None or not is_a(node, "Mul"):
        return None
    found = filter(None, map(excitation_of, filter(None, node.inputs)))
    return next((each for each in found if each.result is node.outputs[0]), None)


def excitation_kernel(excitation: Excitation) -> Kernel:
    """Returns the kernel that turns the image's moments into a scale and a shift."""
    source, first, activation, second, gate, _ = excitation
    hidden, channels = first.matrix.shape
    macros = {"hidden": hidden, "channels": channels, "threads": _THREADS, "activation": activation.name}
    macros["is_hard"] = is_a(gate, "HardSigmoid")
    code = nvrtc.compiled(["norm/excitation"], source.dtype, macros, ["partials", "voxels"])
    weights = b"".join(each.tobytes() for each in (first.matrix, second.matrix.T, first.bias, second.bias))
    slopes = activation.slope, gate.attributes.get_float("alpha", 0.2), gate.attributes.get_float("beta", 0.5)
    return Kernel("excitation", OverSamples(), code, lambda: weights, slopes)


def _dense_after(vectors: ir.Value, image: ir.Value) -> _Dense | None:
    """The linear layer or pointwise convolution that alone reads the vectors, in the image's precision."""
    node = _reader(vectors := _reshaped(vectors))
    if node is None or not (is_marked(node) and is_a(node, "Conv", "Gemm", "MatMul")) or node.inputs[0] is not vectors:
        return None
    weight, *bias = (constant(value) for value in node.inputs[1:] if value)
    attributes, result = node.attributes, node.outputs[0]
    factors = {attributes.get_float("alpha", 1.0), attributes.get_float("beta", 1.0), attributes.get_int("group", 1)}
    if weight is None or None in bias or factors != {1} or attributes.get_int("transA") or len(weight.shape) < 2:
        return None
    array = weight.numpy() if is_a(node, "Conv") or attributes.get_int("transB") else weight.numpy().T
    outputs, inputs, *taps = array.shape
    biases = [each.numpy().astype(np.float32) for each in bias if each is not None] or [np.zeros(outputs, np.float32)]
    fits = (
        result.dtype == image.dtype in HALVES
        and math.prod(taps) == 1
        and biases[0].shape == (outputs,)
        and _has_vectors(vectors, image, inputs, len(taps))
        and _has_vectors(result, image, outputs, len(taps))
        and not any(attributes.get_ints("pads", []))
    )
    if not fits:
        return None
    if (reader := _reader(result)) and (added := for_each_channel(reader, "Add", axis=1)):
        result, biases = reader.outputs[0], [biases[0] + added[1]]
    return _Dense(node, array.reshape(outputs, inputs), biases[0], result)


def _reshaped(value: ir.Value) -> ir.Value:
    """The last of the reshapes and casts to half precision that alone read a value."""
    reader = _reader(value)
    is_narrowed = reader and is_a(reader, "Cast") and reader.outputs[0].dtype in HALVES
    return _reshaped(reader.outputs[0]) if reader and (is_narrowed or is_a(reader, *RESHAPES)) else value


def _reader(value: ir.Value) -> ir.Node | None:
    """The only node that reads a value's numbers. In a range of sizes, `expand_as` also asks for its shape."""
    readers = [use.node for use in value.uses() if not is_a(use.node, "Shape")]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def _has_vectors(value: ir.Value, image: ir.Value, length: int, axes: int) -> bool:
    """Whether a value has a vector for each of the image's samples, followed by so many axes of size one."""
    return corners(value) == [(batch, length, *[1] * axes) for batch, *_ in corners(image)]
