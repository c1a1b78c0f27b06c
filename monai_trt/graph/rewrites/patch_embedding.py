"""A convolution over large patches that do not overlap is a linear layer on the values of each patch.

Kernels for convolutions gather a few channels at each tap, so they take ten times as long on a ViT's first layer.
"""

import math

import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import dense_convolution, is_a, is_transpose, shape_of, to_image, to_tokens

_LEAST_TAPS = 64


def rewrite(model: ir.Model) -> int:
    """Replaces each such convolution with a matmul, if the image has fixed sizes that its patches fill."""
    changed = replace_nodes(model, _replacement)
    if changed:
        replace_nodes(model, _without_the_image)
    return changed


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if (found := dense_convolution(node, "Conv")) is None or any(node.attributes.get_ints("pads", [])):
        return None
    (outputs, inputs, *patch), sizes = found.weight.shape, shape_of(found.source)[2:]
    is_tiled = all(isinstance(size, int) and size % side == 0 for size, side in zip(sizes, patch, strict=True))
    if not is_tiled or list(node.attributes.get_ints("strides", [])) != patch or math.prod(patch) < _LEAST_TAPS:
        return None
    grid, rank = [size // side for size, side in zip(sizes, patch, strict=True)], len(patch)
    split = edit.reshape(found.source, [inputs, *(size for pair in zip(grid, patch, strict=True) for size in pair)])
    patches = edit.transpose(split, [0, *range(2, 2 * rank + 2, 2), *range(1, 2 * rank + 2, 2)])
    matrix, shape = found.weight.reshape(outputs, -1).T, [shape_of(split)[0], *grid, outputs]
    tokens = edit.node("MatMul", [edit.reshape(patches, [*grid, len(matrix)]), matrix], shape)
    if found.bias is not None:
        tokens = edit.node("Add", [tokens, found.bias], shape)
    return edit.transpose(tokens, to_image(rank + 2))


def _without_the_image(edit: Editor, node: ir.Node) -> ir.Value | None:
    """A transformer flattens the image and makes tokens of it again, which would move them twice."""
    flattening = node.inputs[0].producer() if is_transpose(node, to_tokens(3)) and node.inputs[0] else None
    image = flattening.inputs[0] if flattening and is_a(flattening, "Reshape") else None
    first, rank = image.producer() if image else None, len(shape_of(image))
    if first is None or rank < 3 or first.inputs[0] is None or not is_transpose(first, to_image(rank)):
        return None
    batch, channels, *grid = shape_of(image)
    is_fixed = all(isinstance(size, int) for size in (channels, *grid))
    if is_fixed and shape_of(node.outputs[0]) == [batch, math.prod(grid), channels]:
        return edit.reshape(first.inputs[0], [math.prod(grid), channels])
    return None
