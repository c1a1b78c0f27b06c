"""Gives linear layers and layer norms to our kernels, in groups that hand each other their tokens.

One layer left to the backend would need an engine of its own, so a group goes to our kernels whole or not at all.
"""

from collections.abc import Iterable
from concurrent.futures import Future

import onnx_ir as ir

from monai_trt.errors import BuildError
from monai_trt.graph.matching import is_a
from monai_trt.graph.strides import RESHAPES, VIEWS
from monai_trt.kernels.attention.ways import FUNCTIONS
from monai_trt.kernels.choice import CUT, ENGINE, LayerTimer, report
from monai_trt.kernels.layer_norm import matcher as layer_norm
from monai_trt.kernels.layer_norm.matcher import LayerNorm, layer_norm_of, wide_sum
from monai_trt.kernels.linear import matcher as linear
from monai_trt.kernels.linear import settings
from monai_trt.kernels.linear.layer import Linear, linear_of
from monai_trt.kernels.linear.search import fastest_ways
from monai_trt.kernels.linear.settings import Variant
from monai_trt.kernels.nodes import Code, Kernel, elements, kernel_of
from monai_trt.kernels.tokens import is_from_a_kernel, origin
from monai_trt.reporting import Log

LEAST_OF_A_GROUP = 10**10  # operations of its largest layer. Below this the backend's fusions gain as much as ours
_PER_ELEMENT = 400  # operations that take as long as reading or writing one element
_ENGINE = ENGINE + 2 * CUT  # with the cuts on both its sides

Group = dict[ir.Node, Linear | LayerNorm]


def place(model: ir.Model, on_hopper: bool, timer: LayerTimer, log: Log) -> None:
    """Replaces the layers of each group that is faster in our kernels and cuBLAS, in place."""
    groups = list(filter(_is_worth_timing, _groups(model.graph)))
    layers = {node: layer for group in groups for node, layer in group.items()}
    linears = {node: layer for node, layer in layers.items() if isinstance(layer, Linear)}
    jobs = _compiling((layer_norm.kernel(each) for each in layers.values() if isinstance(each, LayerNorm)), timer)
    ways = dict(zip(linears, fastest_ways(linears.values(), on_hopper, timer), strict=True))
    followed = {node: layer for node, layer in linears.items() if layer.is_activated or layer.sum}
    jobs += _compiling((settings.kernel(layer, ways[node].tile) for node, layer in followed.items()), timer)
    try:
        for job in jobs:
            job.result()
    except BuildError as error:
        return report(error, log)
    gains = [sum(ways[node].gain for node in group if node in ways) - _cost_of_cuts(group, timer) for group in groups]
    chosen = {node for group, gain in zip(groups, gains, strict=True) if gain > 0 for node in group}
    for node in [node for node in model.graph if node in chosen]:
        _put(model.graph, node, ways[node].tile if node in ways else None)


def _compiling(kernels: Iterable[Kernel], timer: LayerTimer) -> list[Future[Code]]:
    """Compiles one kernel for each kind of layer, to learn before any is replaced whether Triton works here."""
    return [timer.threads.submit(each.code) for each in {(k.function, k.sizing): k for k in kernels}.values()]


def _groups(graph: ir.Graph) -> list[Group]:
    layers = {node: layer for node in graph if (layer := linear_of(node) or layer_norm_of(node))}
    partners = {layer.partner for layer in layers.values() if isinstance(layer, Linear)}
    groups: list[tuple[set[ir.Value], Group]] = []
    for node, layer in layers.items():
        if node not in partners:
            values, members = {*map(origin, _operands(layer)), *_results(layer)}, {node: layer}
            for joined in [each for each in groups if not values.isdisjoint(each[0])]:
                groups.remove(joined)
                values, members = values | joined[0], joined[1] | members
            groups.append((values, members))
    return [members for _, members in groups]


def _operands(layer: Linear | LayerNorm) -> list[ir.Value]:
    if isinstance(layer, Linear):
        return [layer.source, layer.sum.addend] if layer.sum else [layer.source]
    return [total.term, total.addend] if (total := wide_sum(layer)) else [layer.source]


def _results(layer: Linear | LayerNorm) -> list[ir.Value]:
    return [layer.result, layer.source] if isinstance(layer, LayerNorm) and wide_sum(layer) else [layer.result]


def _given(group: Group) -> set[ir.Value]:
    operands = {origin(value) for layer in group.values() for value in _operands(layer)}
    return operands - {value for layer in group.values() for value in _results(layer)}


def _is_attention(node: ir.Node | None) -> bool:
    return node is not None and (is_a(node, "Attention") or (bool(kernel_of(node)) and node.op_type in FUNCTIONS))


def _is_attended(value: ir.Value) -> bool:
    return any(
        any(map(_is_attended, node.outputs)) if is_a(node, *VIEWS) else _is_attention(node)
        for node in value.consumers()
    )


def _is_worth_timing(group: Group) -> bool:
    """Whether a group is large, or all that lies between kernels and an attention.

    Norms alone must follow a kernel, and be large or all of an engine.
    """
    if linears := [layer for layer in group.values() if isinstance(layer, Linear)]:
        given = _given(group)
        others = {value for value in given if not _is_attention(value.producer())}
        is_beside_attention = others != given or any(_is_attended(layer.result) for layer in linears)
        is_between = is_beside_attention and bool(others) and all(map(is_from_a_kernel, others))
        return is_between or any(map(_is_large, linears))
    return all(
        is_from_a_kernel(norm.source) and (_is_large(norm) or _goes_to_kernels(norm.result)) for norm in group.values()
    )


def _is_large(layer: Linear | LayerNorm) -> bool:
    """By its arithmetic, or by the memory that it moves, as the narrow layers of a Swin transformer do."""
    operations = 2 * layer.tokens * layer.inputs * layer.columns if isinstance(layer, Linear) else 0
    return max(operations, _PER_ELEMENT * (elements(layer.source) + elements(layer.result))) >= LEAST_OF_A_GROUP


def _goes_to_kernels(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        _goes_to_kernels(node.outputs[0]) if is_a(node, "Transpose", *RESHAPES) else kernel_of(node)
        for node in value.consumers()
    )


def _cost_of_cuts(group: Group, timer: LayerTimer) -> float:
    """Each operand from the backend ends an engine and a fusion. Each from a kernel would start one without us.

    Attention counts as neither, since it gets a kernel once its neighbours have them. At the end of an engine, the
    backend would add a layer's bias in a pass of its own.
    """
    given = {value for value in _given(group) if not is_a(value.producer(), "Attention")}
    cuts = sum(-_ENGINE if is_from_a_kernel(each) else _ENGINE + timer.floor(0, elements(each)) for each in given)
    last = [layer.result for layer in group.values() if isinstance(layer, Linear) and _goes_to_kernels(layer.result)]
    return cuts - sum(timer.floor(0, 2 * elements(result)) for result in last)


def _put(graph: ir.Graph, node: ir.Node, tile: Variant | None) -> None:
    """The layer is read again, since those before it have replaced its operands, and may have taken in its sum."""
    if tile and (layer := linear_of(node)):
        linear.put(layer, tile)
    elif norm := layer_norm_of(node):
        layer_norm.put(norm)
    for each in reversed(graph):  # what a kernel has taken in would still count as a reader
        if not any(value.uses() or value.is_graph_output() for value in each.outputs):
            graph.remove(each, safe=True)
