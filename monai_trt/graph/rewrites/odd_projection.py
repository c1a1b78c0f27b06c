"""A network's last convolution, with kernel 1 and an odd number of classes, as a matrix product.

The convolution writes channels last, which is slow unless their number divides by 8, and a transpose follows it.
The product writes them first, as they are returned.
"""

import math

import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import convolution, is_fused_into_output, is_marked, shape_of

LEAST_OUTPUTS = 32


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if is_marked(node):
        return None
    if (found := convolution(node, "Conv", kernel=1, stride=1, padding=0)) is None:
        return None
    outputs, inputs = found.weight.shape[:2]
    if outputs < LEAST_OUTPUTS or outputs % 8 == 0 or not is_fused_into_output(node.outputs[0]):
        return None
    batch, _, *sizes = shape_of(found.source)
    columns = edit.channels_first(edit.reshape(edit.channels_last(found.source), [math.prod(sizes), inputs]))
    product = edit.node(
        "MatMul", [found.weight.reshape(1, outputs, inputs), columns], [batch, outputs, math.prod(sizes)]
    )
    return edit.reshape(edit.biased(product, found.bias), [outputs, *sizes])
