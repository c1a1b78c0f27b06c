"""An operator that has no translation, or none that the backend takes, becomes a step that PyTorch runs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import evaluator
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from monai_trt.call import tree
from monai_trt.graph.torch_operator import make_step
from monai_trt.torch_internals import schema_of, tree_leaves

_PLACEMENT = ("device", "layout", "memory_format", "pin_memory")  # a step's tensors are dense, on the engine's device
_SLICE = torch.ops.aten.slice.Tensor


def dispatch(lacks: Callable[[ir.Node], bool], usual: Any, node: fx.Node, registry: Any) -> tuple[Any, str]:
    """Stands in for the exporter's choice of a translation."""
    translate, reason = usual(node, registry)
    return (partial(_translated, node, translate, lacks) if _can_be_a_step(node) else translate), reason


def _can_be_a_step(node: fx.Node) -> bool:
    return schema_of(node.target) is not None and all(isinstance(each, torch.Tensor) for each in _values(node))


def _values(node: fx.Node) -> list[Any]:
    """That it takes and gives."""
    return tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])


def _translated(node: fx.Node, translate: Any, lacks: Callable[[ir.Node], bool], /, *args: Any, **kwargs: Any) -> Any:
    recorder: Any = evaluator.default()
    try:
        results = translate(*args, **kwargs)
    except Exception:  # there is none, or it does not take these arguments
        pass
    else:
        # A backend without NonZero has no tensors whose sizes depend on values.
        ragged = [ir.node("NonZero", [])] if _is_ragged(node) else []
        if not any(map(lacks, [*ragged, *_inlined(recorder.nodes, recorder.functions)])):
            return results
    values = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ir.Value)]
    recorder.nodes.append(step := _step(node, values))
    return step.outputs[0] if isinstance(node.meta["val"], torch.Tensor) else list(step.outputs)


def _is_ragged(node: fx.Node) -> bool:
    """torch 2.11 also takes a slice's length for unknown, though it follows from sizes."""
    if not free_unbacked_symbols(_values(node)):
        return False
    return {each.target for each in node.graph.nodes if each.meta.get("unbacked_bindings")} != {_SLICE}


def _inlined(nodes: Any, functions: dict[Any, Any]) -> Iterator[ir.Node]:
    for node in nodes:
        function = functions.get(node.op_identifier())
        body = getattr(function, "function_ir", function)
        yield from [node] if body is None else _inlined(body.all_nodes(), functions)


def _step(node: fx.Node, values: list[ir.Value]) -> ir.Node:
    given = [leaf for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, fx.Node)]
    value_of = dict(zip(given, values, strict=True))
    flatten = tree.Flattener((fx.Node,))
    arguments = flatten([_plain(node.args), {k: _plain(v) for k, v in node.kwargs.items() if k not in _PLACEMENT}])
    inputs = [value_of[each] for each in flatten.leaves]
    are_complex = [each.meta["val"].is_complex() for each in flatten.leaves]
    outputs = len(tree_leaves(node.meta["val"]))
    return make_step(str(node.target), arguments, inputs, are_complex, "device" in node.kwargs, outputs)


def _plain(argument: Any) -> Any:
    return list(map(_plain, argument)) if isinstance(argument, list | tuple) else argument
