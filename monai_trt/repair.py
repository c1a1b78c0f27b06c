"""When a reduced-precision engine misses PyTorch: which layers to keep in fp32, from the cheapest cure up."""

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .export import Precision, products
from .export.adapters import adapt
from .export.rewrites.own_kernels import is_marked
from .signature import Call
from .twin import in_float32, make_twin

_FP16_RANGE = (1e-3, 3e4)  # of a tensor's largest value, with room for partial sums and for its smaller values
_SHARE_OF_WORK = 1 / 3
_BEYOND_ROUNDING = 0.3


def repairs(graph: ir.Graph, missed: str, error: float, module: nn.Module, call: Call) -> Iterator[Precision]:
    """At most four precisions to try in turn. `error` is that of the first engine, in precision `missed`."""
    nodes = products(graph)
    modules = _out_of_range(module, call) if missed == "fp16" else set()
    kept = frozenset(str(node.name) for node in nodes if str(node.name).rpartition("/")[0] in modules)
    if kept:
        yield Precision(missed, kept)
    elif _BEYOND_ROUNDING < error < math.inf:
        return
    if missed in ("fp16", "bf16"):
        sums = [node for node in nodes if node.op_type != "Attention" and not is_marked(node)]  # those sum in fp32
        for widened in dict.fromkeys(map(_names, [sums] if kept else [_best_value(sums), sums])):
            if widened - kept and math.isfinite(error):
                yield Precision(missed, kept, widened - kept)
        yield Precision("tf32")
    yield Precision("fp32")


def _names(nodes: list[ir.Node]) -> frozenset[str]:
    return frozenset(str(node.name) for node in nodes)


def _best_value(nodes: list[ir.Node]) -> list[ir.Node]:
    """A product's error grows with the length of its sums, and its cost with that times the size of its result.

    So those with the smallest results remove the most error for their cost.
    """
    nodes = sorted(nodes, key=lambda node: _size(node.outputs[0]))
    costs = [_size(node.outputs[0]) * _length_of_sums(node) for node in nodes]
    spent = torch.tensor(costs, dtype=torch.float64).cumsum(0)
    return nodes[: int((spent <= _SHARE_OF_WORK * sum(costs)).sum())]


def _size(value: ir.Value | None, axes: slice = slice(None)) -> int:
    return math.prod(size for size in list((value and value.shape) or ())[axes] if isinstance(size, int))


def _length_of_sums(node: ir.Node) -> int:
    return _size(node.inputs[1], slice(1, None)) if node.op_type == "Conv" else _size(node.inputs[0], slice(-1, None))


def _out_of_range(module: nn.Module, call: Call) -> set[str]:
    """The paths of the modules that, in fp32, take or give a tensor that fp16 cannot hold."""
    twin, found = adapt(make_twin(module, in_float32)), set()

    def watch(path: str, *values: Any) -> None:
        for tensor in tree_leaves(values):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel():
                largest = float(torch.linalg.vector_norm(tensor, math.inf))
                if largest and not _FP16_RANGE[0] < largest < _FP16_RANGE[1]:
                    found.add(path)

    for path, child in list(twin.named_modules())[1:]:
        child.register_forward_hook(lambda _, inputs, output, path=path: watch(path, inputs, output))
    args, kwargs = call.arguments([in_float32(leaf) if type(leaf) is not float else leaf for leaf in call.copies()])
    try:
        with torch.no_grad(), call.autocast(enabled=False):
            watch("", args, kwargs, twin.forward(*args, **kwargs))
    except torch.OutOfMemoryError:
        pass  # the later repairs need no run
    return found
