"""A transformer's residual stream, which each of its sums would round once more in a low precision."""

import onnx_ir as ir

from monai_trt.graph.matching import is_a
from monai_trt.graph.strides import RESHAPES

NORMS = "LayerNormalization", "RMSNormalization"
# Autocast rounds no sum. With so many roundings a network errs up to 1.3 times as much, and ViT-L with all 48 errs 1.8
# times as much. The first ones matter least, since the stream grows.
ROUNDED_SUMS = 12


def late_sums(graph: ir.Graph) -> set[ir.Node]:
    """Returns the sums that a norm of tokens reads, and that follow ROUNDED_SUMS others of their stream."""
    depths: dict[ir.Value | None, int] = {}
    late = set()
    for node in graph:
        if is_a(node, *RESHAPES):
            depths[node.outputs[0]] = depths.get(node.inputs[0], 0)
        elif is_a(node, "Add") and _is_normed(node.outputs[0]):
            depths[node.outputs[0]] = depth = 1 + max(depths.get(value, 0) for value in node.inputs)
            late |= {node} if depth > ROUNDED_SUMS else set()
    return late


def is_in_stream(value: ir.Value | None, sums: set[ir.Node]) -> bool:
    """Whether a value is the result of one of these sums, perhaps in another shape."""
    node = value.producer() if value else None
    return node is not None and (node in sums or (is_a(node, *RESHAPES) and is_in_stream(node.inputs[0], sums)))


def _is_normed(value: ir.Value) -> bool:
    return any(
        _is_normed(node.outputs[0]) if is_a(node, *RESHAPES) else is_a(node, *NORMS) for node in value.consumers()
    )
