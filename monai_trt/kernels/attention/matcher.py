"""Puts the fastest kernel in the place of each attention, unless the backend is faster still."""

import math
from concurrent.futures import Future, wait
from functools import partial

import onnx_ir as ir

from monai_trt.graph.sizes import usual_shape
from monai_trt.kernels.attention.layer import Layer, layer_of, shape_in_use
from monai_trt.kernels.attention.operands import shapes_of
from monai_trt.kernels.attention.pattern import attention_at
from monai_trt.kernels.attention.settings import ShiftedSettings
from monai_trt.kernels.attention.ways import Library, Way, alone, put, ways
from monai_trt.kernels.choice import CUT, ENGINE, LIBRARY_LEAD, LayerTimer
from monai_trt.kernels.nodes import CHUNK, elements, kernel_of

# Scores of a graph and of a layer, below which compiling would cost more than any number of calls gain.
LEAST_SCORES, LEAST_OF_A_LAYER, LEAST_BETWEEN_KERNELS = 2**27, 2**23, 2**16
_OPSET = 23

Jobs = dict[Way | None, Future[float]]  # the time of each way, and under None the backend's


def start_timing(model: ir.Model, on_hopper: bool, timer: LayerTimer) -> None:
    """Has the timer's threads take the times that `place` will need, while other layers are searched."""
    _started(_large(model.graph), on_hopper, timer)


def place(model: ir.Model, on_hopper: bool, timer: LayerTimer) -> None:
    """Replaces each large attention on which a kernel wins, in place."""
    _replace(_large(model.graph), on_hopper, timer)


def place_between_kernels(model: ir.Model, on_hopper: bool, timer: LayerTimer) -> None:
    """Does the same for attention that is smaller, but would be all of an engine between two kernels."""
    if any(map(kernel_of, model.graph)):
        nodes = [node for node, scores in _scores(model.graph).items() if scores >= LEAST_BETWEEN_KERNELS]
        _replace(
            [node for node in nodes if (layer := _layer_at(node)) and _kernels_beside(layer) == 2], on_hopper, timer
        )


def _large(graph: ir.Graph) -> list[ir.Node]:
    scores = _scores(graph)
    return [node for node in scores if scores[node] >= LEAST_OF_A_LAYER and sum(scores.values()) >= LEAST_SCORES]


def _layer_at(node: ir.Node) -> Layer | None:
    return layer_of(found) if (found := attention_at(node)) else None


def _started(nodes: list[ir.Node], on_hopper: bool, timer: LayerTimer) -> dict[str, Jobs]:
    kinds = {_kind(layer, on_hopper): layer for layer in filter(None, map(_layer_at, nodes))}
    return {kind: _jobs(layer, on_hopper, timer) for kind, layer in kinds.items()}


def _replace(nodes: list[ir.Node], on_hopper: bool, timer: LayerTimer) -> None:
    jobs = _started(nodes, on_hopper, timer)
    wait([job for race in jobs.values() for job in race.values()])  # they read the graph
    for layer in filter(None, map(_layer_at, nodes)):  # found anew, since one may read the last one's result
        if way := _fastest(layer, jobs.get(_kind(layer, on_hopper)) or _jobs(layer, on_hopper, timer), timer):
            put(layer, way)


def _scores(graph: ir.Graph) -> dict[ir.Node, int]:
    """The number of each attention's scores in a usual call, by its last product."""
    found = {node: (shapes_of(each.query), shapes_of(each.key)) for node in graph if (each := attention_at(node))}
    return {node: math.prod(query[1][:2]) * key[1][1] for node, (query, key) in found.items() if query and key}


def _kernels_beside(layer: Layer) -> int:
    """On how many of its two sides the graph is cut anyway."""
    readers = layer.destination.consumers()
    is_after_one = all(kernel_of(source.value.producer()) and not source.order for source in layer.sources)
    return is_after_one + (bool(readers) and all(map(kernel_of, readers)))


def _kind(layer: Layer, on_hopper: bool) -> str:
    """Layers of one kind share their race."""
    return repr([_outline(layer), ways(layer, on_hopper)])


def _outline(layer: Layer) -> str:
    """All that a layer's times depend on."""
    (addend, table, distances), shapes = layer.bias, list(map(shape_in_use, layer.sources))
    grid = [(each.vectors.shape, each.query_step, each.key_step) for each in distances]
    bias = addend and usual_shape(addend.value), table and (table.picks.shape, table.rows, len(table.slices)), grid
    return repr([layer.dtype, layer.geometry, shapes, bias, layer.attention.is_causal])


def _jobs(layer: Layer, on_hopper: bool, timer: LayerTimer) -> Jobs:
    """The backend could not win with distances, since it would write out their sum."""
    outline, submit = _outline(layer), timer.threads.submit
    theirs: Jobs = {} if layer.bias.distances else {None: submit(timer.backend, _example(layer))}
    return theirs | {
        way: submit(timer.kernels, (way, outline), partial(alone, layer, way)) for way in ways(layer, on_hopper)
    }


def _fastest(layer: Layer, jobs: Jobs, timer: LayerTimer) -> Way | None:
    """Counts each way's cuts with the fusions that they end, and the copies if it cannot read a packed projection."""
    sizes, geometry, cut_anyway = layer.sizes, layer.geometry, _kernels_beside(layer)
    pairs = zip(layer.sources, (sizes.queries, sizes.keys, sizes.keys), strict=True)
    packed = sum(tokens for source, tokens in pairs if source.packing.width)
    copies = timer.floor(0, 2 * sizes.samples * geometry.heads * geometry.size * packed)
    terms = [term.path[0] for term in layer.attention.terms]
    further_terms = timer.floor(0, sum(map(elements, terms))) if len(terms) > 1 else 0
    engine = cut_anyway * CUT + (cut_anyway == 2) * ENGINE

    def seconds(way: Way | None) -> float:
        time = jobs[way].result()
        if way is None:
            return time + copies + further_terms + engine
        if isinstance(way, ShiftedSettings):
            return time + copies + 2 * CUT + engine
        return time * (LIBRARY_LEAD if isinstance(way, Library) else 1) + (2 - cut_anyway) * (CUT + copies / 2)

    best = min(jobs, key=seconds)
    return best if seconds(best) < math.inf else None


def _example(layer: Layer) -> ir.Node:
    """The layer as one node in a graph of its own. Spelled out with a bias, the backend would get its keys aligned."""
    (samples, queries, keys, _), geometry, (addend, table, _) = layer.sizes, layer.geometry, layer.bias
    keys += -keys % CHUNK if layer.attention.is_spelled_out and layer.attention.terms else 0
    shapes = [(samples, geometry.heads, tokens, geometry.size) for tokens in (queries, queries, keys, keys)]
    if addend or table:
        is_shared = not addend or elements(addend.value) <= geometry.heads * queries * keys
        shapes.append((1, geometry.heads, queries, keys) if is_shared else (samples, 1, queries, keys))
    result, *given = (ir.val(f"value_{index}", layer.dtype, ir.Shape(shape)) for index, shape in enumerate(shapes))
    node = ir.node("Attention", given, {"is_causal": int(layer.attention.is_causal)}, outputs=[result])
    ir.Graph(given, [result], nodes=[node], opset_imports={"": _OPSET}, name="layer")
    return node
