"""Padding by nothing, as in the decoder of MONAI's BasicUNet, would be a copy in an engine between two kernels."""

import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a


def rewrite(model: ir.Model) -> int:
    """Has the readers of each such padding read its source."""
    changed = 0
    for node in model.graph:
        widths = constant(node.inputs[1]) if is_a(node, "Pad") else None
        if widths is not None and not widths.numpy().any() and (source := node.inputs[0]):
            changed += bool(uses := list(node.outputs[0].uses()))
            for reader, index in uses:
                reader.replace_input_with(index, source)
    return changed
