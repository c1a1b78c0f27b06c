"""A linear layer with all that its kernel can take in, read from the graph."""

import math
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import (
    constant,
    is_a,
    is_marked,
    is_transpose,
    only_reader,
    private_producer,
    shape_of,
    to_image,
)
from monai_trt.graph.sizes import usual_shape
from monai_trt.graph.strides import RESHAPES
from monai_trt.kernels import neighbours
from monai_trt.kernels.layer_norm.matcher import has_a_norm
from monai_trt.kernels.nodes import CHUNK, MOST_VOXELS
from monai_trt.kernels.sizing import Shapes, require
from monai_trt.kernels.tokens import ScaledSum, are_tokens, for_each_channel, keeps_channels, sum_of
from monai_trt.options import Shape

_WIDEST = 2**20  # so that the offsets within a tile have 32 bits


class Curve(NamedTuple):
    """An activation. A smooth one is x * (1 + tanh(p(x))) / 2, for an odd polynomial p, so all share their code."""

    name: str  # "identity", "leaky" or "smooth"
    coefficients: tuple[float, float, float] = (0, 0, 0)  # of x, x**3 and x**5, or the slope of a leaky one


IDENTITY = Curve("identity")
GELU = Curve("smooth", (0.797507884, 0.0370056460, -0.000351516788))  # fitted. It is within 2.6e-5 of the exact one
TANH_GELU = Curve("smooth", (math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi), 0))


class Product(NamedTuple):
    """A matrix as [input][output], and its bias."""

    matrix: np.ndarray
    bias: np.ndarray

    def columns(self, start: int, count: int) -> "Product":
        """Returns the product that gives some of the outputs."""
        return Product(self.matrix[:, start : start + count], self.bias[start : start + count])


@dataclass(frozen=True)
class Linear:
    """activated = activation(first product) * second product, if there is one. Then comes the sum, if there is one."""

    source: ir.Value
    products: tuple[Product, ...]
    activated: ir.Value
    activation: Curve = IDENTITY
    sum: ScaledSum | None = None
    adds_images: bool = False  # the sum follows a transpose, and has its channels in the second place
    partner: ir.Node | None = None  # which gives the second product

    @property
    def result(self) -> ir.Value:
        """The last value that the layer covers."""
        return self.sum.result if self.sum else self.activated

    @property
    def tokens(self) -> int:
        """The number of tokens in a usual call."""
        return math.prod(usual_shape(self.source)[:-1])

    @property
    def inputs(self) -> int:
        """The channels of the source."""
        return len(self.products[0].matrix)

    @property
    def outputs(self) -> int:
        """The channels of the result."""
        return len(self.products[0].bias)

    @property
    def columns(self) -> int:
        """The channels of all products together."""
        return self.outputs * len(self.products)

    @property
    def is_activated(self) -> bool:
        """Whether it has an activation or a gate."""
        return self.activation != IDENTITY or len(self.products) > 1

    @property
    def is_summed_in_a_norm(self) -> bool:
        """Whether a norm reads its sum, and so could compute that."""
        return self.sum is not None and not self.adds_images and has_a_norm(self.result)

    def interleaved(self) -> Product:
        """Returns the products as one, whose columns are theirs in turn."""
        if len(self.products) == 1:
            return self.products[0]
        matrix, bias = (np.stack(each, -1) for each in zip(*self.products, strict=True))
        return Product(matrix.reshape(len(matrix), -1), bias.ravel())

    def padded(self, depth: int, columns: int) -> Product:
        """Returns the interleaved product, with its bias in fp32 and zeros that fill the tiles."""
        (matrix, bias), spare = self.interleaved(), (0, -self.columns % columns)
        return Product(np.pad(matrix, [(0, -self.inputs % depth), spare]), np.pad(bias.astype(np.float32), spare))

    def padded_scale(self, columns: int) -> np.ndarray:
        """Returns the sum's scale in fp32, with zeros up to the length of the padded bias."""
        scale, width = self.sum.scale if self.sum else np.ones(0), self.columns + -self.columns % columns
        return np.pad(scale.astype(np.float32), (0, width - len(scale)))


def tokens_and_result(shapes: Shapes, inputs: int, outputs: int) -> tuple[int, Shape]:
    """Takes the shapes of a source and an addend, whose shape the result has. Raises RunError if they do not fit."""
    (*axes, width), addend = shapes
    result, tokens = addend or (*axes, outputs), math.prod(axes)
    given = width, math.prod(result[:-1]), result[-1]
    require(given == (inputs, tokens, outputs) and tokens <= MOST_VOXELS, shapes)
    return tokens, result


def linear_of(node: ir.Node) -> Linear | None:
    """Returns the layer that starts at a node, or None unless it multiplies tokens by constant weights."""
    if (plain := _plain(node)) is None:
        return None
    activated, activation = _activation_after(plain.activated)
    layer = replace(plain, activated=activated, activation=activation)
    layer = _gated_by_a_half(plain) or _gated_by_a_partner(layer) or layer
    value, width = layer.activated, shape_of(layer.activated)[-1]
    while (reader := only_reader(value)) and is_a(reader, *RESHAPES) and shape_of(reader.outputs[0])[-1:] == [width]:
        value = reader.outputs[0]
    if reader and is_transpose(reader, to_image(len(shape_of(value)))):
        value = reader.outputs[0]
        while (reader := only_reader(value)) and keeps_channels(reader):
            value = reader.outputs[0]
        total = sum_of(value, axis=1)
        return replace(layer, sum=total, adds_images=total is not None)
    return replace(layer, sum=sum_of(value))


def _plain(node: ir.Node | None) -> Linear | None:
    """A product and its bias."""
    if node is None or not (is_marked(node) and is_a(node, "MatMul", "Gemm")):
        return None
    (source, weight, given), result, attributes = (*node.inputs, None)[:3], node.outputs[0], node.attributes
    weights, biases = constant(weight), constant(given)
    factors = {attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
    if source is None or weights is None or len(weights.shape) != 2 or attributes.get_int("transA") or factors != {1}:
        return None
    if not (are_tokens(source) and are_tokens(result)) or max(weights.shape.numpy()) > _WIDEST:
        return None
    matrix = weights.numpy().T if attributes.get_int("transB") else weights.numpy()
    bias = np.zeros(matrix.shape[1], np.float32)
    if given is not None:
        if biases is None or biases.shape.numpy() != bias.shape:
            return None
        bias = biases.numpy().astype(np.float32)
    elif (reader := only_reader(result)) and (added := for_each_channel(reader, "Add")):
        result, bias = reader.outputs[0], added[1]
    return Linear(source, (Product(matrix, bias),), result)


def _activation_after(value: ir.Value) -> tuple[ir.Value, Curve]:
    result, (name, slope) = neighbours.activation_after(value)
    if curve := {"leaky": Curve("leaky", (slope, 0, 0)), "silu": _swish(1), "gelu": GELU}.get(name):
        return result, curve
    reader = only_reader(value)
    if reader and is_a(reader, "Gelu") and reader.attributes.get_string("approximate") == "tanh":
        return reader.outputs[0], TANH_GELU
    if len(value.uses()) == 2 and not value.is_graph_output():
        for scaling, product in permutations(use.node for use in value.uses()):
            scaled, sigmoid = for_each_channel(scaling, "Mul"), only_reader(scaling.outputs[0])
            is_gate = sigmoid and is_a(sigmoid, "Sigmoid") and only_reader(sigmoid.outputs[0]) is product
            if scaled and is_gate and is_a(product, "Mul") and np.ptp(scaled[1]) == 0:
                return product.outputs[0], _swish(float(scaled[1][0]))
    return value, IDENTITY


def _swish(factor: float) -> Curve:
    """x * sigmoid(factor * x), which is SiLU for 1, and CLIP's quick GELU for 1.702."""
    return Curve("smooth", (factor / 2, 0, 0))


def _gated_by_a_half(layer: Linear) -> Linear | None:
    split, (product,), shape = only_reader(layer.activated), layer.products, shape_of(layer.activated)
    if split is None or not is_a(split, "Split") or split.attributes.get_int("axis") not in (-1, len(shape) - 1):
        return None
    width = shape[-1] // 2
    if width % CHUNK or [shape_of(half)[-1:] for half in split.outputs] != [[width]] * 2:
        return None
    for order in permutations(range(2)):
        activated, activation = _activation_after(split.outputs[order[0]])
        reader = only_reader(activated)
        if reader and is_a(reader, "Mul") and only_reader(split.outputs[order[1]]) is reader:
            products = tuple(product.columns(index * width, width) for index in order)
            return Linear(layer.source, products, reader.outputs[0], activation)
    return None


def _gated_by_a_partner(layer: Linear) -> Linear | None:
    reader = only_reader(layer.activated)
    if layer.activation == IDENTITY or reader is None or not is_a(reader, "Mul"):
        return None
    (factor,) = (value for value in reader.inputs if value is not layer.activated)
    node = private_producer(factor)
    if biased := for_each_channel(node, "Add"):
        node = private_producer(biased[0])
    other = _plain(node)
    if other and other.source is layer.source and other.activated is factor and other.outputs == layer.outputs:
        return replace(layer, products=layer.products + other.products, activated=reader.outputs[0], partner=node)
    return None
