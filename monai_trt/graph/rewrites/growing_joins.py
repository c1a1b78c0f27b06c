"""A join that repeats an earlier one and adds a part takes that one's result, as the layers of a DenseNet can."""

import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import is_a, shape_of


def rewrite(model: ir.Model) -> int:
    """Gives each such join two parts, which a kernel can read where they lie."""
    results: dict[tuple[object, ...], ir.Value] = {}

    def replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
        if not is_a(node, "Concat") or not (shape := shape_of(node.outputs[0])):
            return None
        parts = (axis := node.attributes.get_int("axis")), *node.inputs
        earlier = results.get(parts[:-1]) if len(node.inputs) > 2 else None
        joined = earlier and edit.node("Concat", [earlier, node.inputs[-1]], shape, axis=axis)
        results[parts] = joined or node.outputs[0]
        return joined

    return replace_nodes(model, replacement)
