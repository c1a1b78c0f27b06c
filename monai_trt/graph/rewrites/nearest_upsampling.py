"""Nearest doubling as a broadcast, which TensorRT can fuse into its neighbours."""

import onnx_ir as ir

from monai_trt.graph.editing import Editor, integers, replace_nodes
from monai_trt.graph.matching import doubled, has_fixed_sizes, shape_of


def rewrite(model: ir.Model) -> int:
    """Replaces each nearest doubling with a broadcast."""
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if (source := doubled(node, "nearest")) is None or not has_fixed_sizes(source):
        return None
    batch, channels, *sizes = shape_of(source)
    single, double = ([channels, *(n for size in sizes for n in (size, copies))] for copies in (1, 2))
    repeated = edit.node("Expand", [edit.reshape(source, single), integers([1, *double])], [batch, *double])
    return edit.reshape(repeated, [channels, *(2 * size for size in sizes)])
