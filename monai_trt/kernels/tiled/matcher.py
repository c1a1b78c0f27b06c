"""Puts a tiled kernel in the place of each convolution that was chosen for one, and of its neighbours."""

import json
from dataclasses import dataclass

import onnx_ir as ir

from monai_trt.graph.matching import KERNEL_MARK, NormNode, constant, is_a, private_producer, shape_of
from monai_trt.kernels.neighbours import Curve, curve_after, sum_after
from monai_trt.kernels.nodes import HALVES, add_kernel, can_be_channels_last, editor_at, take_over
from monai_trt.kernels.norm.matcher import fitting_norm, scale_and_shift
from monai_trt.kernels.tiled.layer import Layer, layer_of
from monai_trt.kernels.tiled.settings import Tile, TiledSettings, compiled

_TILE = "monai_trt.tile"


@dataclass(frozen=True)
class _Head:
    """What the kernel takes in before its convolution."""

    source: ir.Value
    second: ir.Value | None = None
    norm: NormNode | None = None
    curve: Curve | None = None


def mark(node: ir.Node, tile: Tile) -> None:
    node.metadata_props.update({KERNEL_MARK: "tiled", _TILE: json.dumps(tile)})


def place(model: ir.Model) -> None:
    for node in list(model.graph):
        is_chosen = node.metadata_props.get(KERNEL_MARK) == "tiled"
        if is_chosen and (layer := layer_of(node)) and layer.source.dtype in HALVES:
            _fuse(node, layer, Tile(*json.loads(node.metadata_props[_TILE])))


def _fuse(node: ir.Node, layer: Layer, tile: Tile) -> None:
    activated, after = curve_after(node.outputs[0])
    total, addend = sum_after(activated)
    end, last = curve_after(total) if addend else (total, None)
    head, dtype, gives_moments = _head(layer), layer.source.dtype, any(map(fitting_norm, end.consumers()))
    second_inputs = shape_of(head.second)[1] if head.second else 0
    settings = TiledSettings(dtype, layer.geometry, tile, second_inputs, head.curve, after, last, gives_moments)
    kernel, edit, shape = compiled(settings, layer), editor_at(end), shape_of(node.outputs[0])
    affine = scale_and_shift(edit, head.norm, head.source) if head.norm else [None, None]
    result = edit.value(dtype, shape)
    moments = edit.value(ir.DataType.FLOAT, [shape[0], gives_moments * settings.parts, shape[1], 2])
    add_kernel(edit, kernel, [head.source, head.second, *affine, addend], [result, moments])
    take_over(edit, end, result)


def _head(layer: Layer) -> _Head:
    producer = private_producer(layer.source)
    if producer is None or layer.geometry.is_depthwise:
        return _Head(layer.source)
    if pair := concatenated(layer.source):
        return _Head(*pair)
    if set(layer.geometry.kernel) == {1}:  # a larger one would repeat the norm for each tap
        for node in [producer, *producer.predecessors()]:
            if (norm := fitting_norm(node)) and can_be_channels_last(norm.source):
                activated, curve = curve_after(node.outputs[0])
                if activated is layer.source:
                    return _Head(norm.source, None, norm, curve)
    return _Head(layer.source)


def concatenated(image: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """The two images whose channels it joins, if nothing else reads it."""
    node = private_producer(image)
    if node is None or not is_a(node, "Concat") or node.attributes.get_int("axis") not in (1, 1 - len(shape_of(image))):
        return None
    images = [value for value in node.inputs if value and constant(value) is None and value.dtype == image.dtype]
    fits = all(len(shape := shape_of(value)) > 1 and isinstance(shape[1], int) and shape[1] for value in images)
    return (images[0], images[1]) if fits and len(node.inputs) == len(set(images)) == 2 else None
