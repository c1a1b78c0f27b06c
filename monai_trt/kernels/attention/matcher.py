"""Finds the attention nodes that suit the kernel, and puts it in their place."""

import onnx_ir as ir

from monai_trt.graph.editing import Editor, replace_nodes
from monai_trt.graph.matching import is_a, is_marked, samples, shape_of, unmasked_attention
from monai_trt.kernels.attention.settings import BLOCK, AttentionSettings, compiled
from monai_trt.kernels.nodes import add_kernel

LEAST_SCORES = 2**30  # below this, a cut between engines costs about as much as the kernel gains
_DTYPES = [ir.DataType.FLOAT16, ir.DataType.FLOAT16, ir.DataType.BFLOAT16]


def suits(node: ir.Node) -> bool:
    if (given := unmasked_attention(node)) is None:
        return False
    query, key, value = map(shape_of, given)
    return (
        all(len(shape) == 4 and all(isinstance(size, int) for size in shape[1:]) for shape in (query, key, value))
        and not any(attribute.value for name, attribute in node.attributes.items() if name != "scale")
        and node.attributes.get_float("scale", 1.0) > 0
        and key == value == [*query[:2], key[2], query[3]]
        and query[3] in (32, 64)
        and query[2] % BLOCK == key[2] % BLOCK == 0
        and samples(given[0]) * query[1] * query[2] * key[2] >= LEAST_SCORES
    )


def place(model: ir.Model) -> None:
    replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    if not (is_marked(node) and is_a(node, "Attention") and node.outputs[0].dtype == ir.DataType.FLOAT16):
        return None
    given = list(filter(None, node.inputs))
    _, heads, queries, size = shape = shape_of(given[0])
    scale = node.attributes.get_float("scale", size**-0.5)
    kernel = compiled(AttentionSettings(heads, queries, shape_of(given[1])[2], size, scale))
    result = edit.value(ir.DataType.FLOAT16, shape)
    add_kernel(edit, kernel, [edit.cast(*pair) for pair in zip(given, _DTYPES, strict=True)], [result])
    return edit.node("Identity", [result], shape)
