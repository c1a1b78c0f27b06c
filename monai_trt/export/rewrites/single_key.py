"""Attention to one key gives its value to every query. MAISI's mask UNet attends so to its anatomy sizes."""

import onnx_ir as ir

from .editing import Editor, integers, replace_nodes
from .matching import is_a, shape_of


def rewrite(model: ir.Model) -> int:
    return replace_nodes(model, _replacement)


def _replacement(edit: Editor, node: ir.Node) -> ir.Value | None:
    given = [value for value in node.inputs if value is not None]
    if not is_a(node, "Attention") or len(given) != 3:  # a mask could hide the key
        return None
    query, _, value = map(shape_of, given)
    if (
        given[2].dtype != ir.DataType.FLOAT
        or any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:])
        or len(query) != 4
        or value[:-1] != [*query[:2], 1]
        or not isinstance(query[2], int)
    ):
        return None
    return edit.node("Expand", [given[2], integers([query[2], 1])], [*query[:3], value[3]])
