"""Marks the nodes for which a kernel of ours is faster. Later rewrites leave them, and the backend replaces them."""

import onnx_ir as ir

from .matching import convolution, has_subgraphs, normalisation, samples, shape_of, unmasked_attention, voxels

MARK = "monai_trt.kernel"
ATTENTION_BLOCK = 64  # tokens that the kernel takes at a time

# Below these sizes, a cut between engines costs about as much as a kernel gains.
LEAST_SCORES = 2**30
LEAST_VOXELS = 10**5
LEAST_ELEMENTS = {"InstanceNormalization": 2**23, "GroupNormalization": 2**25}
LEAST_SIDE = 16  # a convolution works on squares of 8 by 8
_MOST_SAMPLES = 1024  # each gets blocks of its own, which small ones leave idle. CUDA stops at 65,535


def rewrite(model: ir.Model) -> int:
    if has_subgraphs(model.graph):
        return 0
    nodes = list(filter(_suits_a_kernel, model.graph))
    for node in nodes:
        node.metadata_props[MARK] = "1"
    return len(nodes)


def is_marked(node: ir.Node | None) -> bool:
    return node is not None and MARK in node.metadata_props


def _suits_a_kernel(node: ir.Node) -> bool:
    fits = _is_large_attention(node) or _is_slim(node) or _is_large_norm(node)
    return fits and samples(node.inputs[0]) <= _MOST_SAMPLES


def _is_large_attention(node: ir.Node) -> bool:
    if (given := unmasked_attention(node)) is None:
        return False
    query, key, value = map(shape_of, given)
    return (
        all(len(shape) == 4 and all(isinstance(size, int) for size in shape[1:]) for shape in (query, key, value))
        and not any(attribute.value for name, attribute in node.attributes.items() if name != "scale")
        and node.attributes.get_float("scale", 1.0) > 0
        and key == value == [*query[:2], key[2], query[3]]
        and query[3] in (32, 64)
        and query[2] % ATTENTION_BLOCK == key[2] % ATTENTION_BLOCK == 0
        and samples(given[0]) * query[1] * query[2] * key[2] >= LEAST_SCORES
    )


def _is_slim(node: ir.Node) -> bool:
    found = convolution(node, "Conv", kernel=3, stride=1, padding=1)
    return found is not None and suits_convolution(found.source, found.weight.shape[1], len(found.weight))


def suits_convolution(image: ir.Value, inputs: int, outputs: int) -> bool:
    """A volume of many voxels and few channels. With more channels, TensorRT's own kernels are as fast."""
    sizes = shape_of(image)[2:]
    return (
        inputs % 16 == 0
        and outputs % (8 if outputs < 48 else 16) == 0
        and max(inputs, outputs) <= 128
        and inputs * outputs <= 96 * 96
        and len(sizes) == 3
        and min(sizes) >= LEAST_SIDE
        and voxels(image) >= LEAST_VOXELS
    )


def _is_large_norm(node: ir.Node) -> bool:
    found = normalisation(node)
    return found is not None and voxels(found.source) * len(found.scale) >= LEAST_ELEMENTS[node.op_type]
