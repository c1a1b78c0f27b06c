"""The ways to compute an attention, each as the kernel nodes that do it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from monai_trt.graph.editing import Editor
from monai_trt.graph.matching import shape_of
from monai_trt.graph.sizes import known_factor, usual_shape
from monai_trt.kernels.attention.bias import Addend, Distance
from monai_trt.kernels.attention.layer import Layer, shape_in_use
from monai_trt.kernels.attention.operands import Source, shapes_of
from monai_trt.kernels.attention.settings import (
    DistanceSettings,
    FlashSettings,
    HopperSettings,
    ShiftedSettings,
    ShortSettings,
    Tiles,
    tile_for,
)
from monai_trt.kernels.nodes import CHUNK, HALVES, LARGEST_GRID, Operator, editor_at, kernel_node, suits_kernels

FUNCTIONS = "attend", "shifted", "short_attention", "flash", "fused_attention"  # of the ways' last nodes
LEAST_KEYS_FOR_A_SHIFT = 1024  # with fewer, copying the operands costs more than a fixed shift saves
LEAST_FOR_POLYNOMIALS = 2**30  # scores, below which their small gain would not repay three more variants
_SHIFTED = [Tiles(64, 64, 4, 3), Tiles(128, 64, 4, 3), Tiles(64, 128, 4, 2), Tiles(128, 64, 8, 3)]
_WITH_POLYNOMIALS = [Tiles(64, 64, 4, 3), Tiles(128, 64, 4, 3), Tiles(128, 64, 8, 3)]
_MANY_KEYS = 512
_SHORT_KEYS = range(17, 321)  # whose scores fit in registers
_TYPES = HALVES | {ir.DataType.FLOAT: "fp32", ir.DataType.BOOL: "fp16"}


@dataclass(frozen=True)
class Library:
    """One of torch's fused kernels."""

    name: str


Way = HopperSettings | ShortSettings | ShiftedSettings | FlashSettings | Library


def ways(layer: Layer, on_hopper: bool) -> list[Way]:
    """Returns the ways that are worth timing."""
    size, found = layer.geometry.size, list[Way]()
    if _can_shift(layer):
        if on_hopper and size == 32:  # with few queries, its large blocks would leave the GPU idle
            return [HopperSettings(layer.geometry), _flash(layer, _tiles(layer)[0])]
        found += [ShiftedSettings(size, tiles) for tiles in _SHIFTED]
        if size == 32:  # the exponentials bound it, which the others have more work around
            is_huge = math.prod(layer.sizes[:3]) * layer.geometry.heads >= LEAST_FOR_POLYNOMIALS
            return [*found, *(ShiftedSettings(size, tiles, 2) for tiles in _WITH_POLYNOMIALS if is_huge)]
    elif on_hopper and _is_short(layer):
        short = ShortSettings(layer.geometry, _keys(layer), layer.dtype)
        return [short, _flash(layer, _tiles(layer)[0]), *_libraries(layer)]
    return [*found, *(_flash(layer, tiles) for tiles in _tiles(layer)), *_libraries(layer)]


def _is_short(layer: Layer) -> bool:
    is_plain = not (layer.attention.terms or layer.attention.is_causal)
    return is_plain and layer.geometry.size in (32, 48, 64) and _keys(layer) in _SHORT_KEYS


def _can_shift(layer: Layer) -> bool:
    attention = layer.attention
    return (
        not (attention.terms or attention.is_causal or attention.is_spelled_out)
        and layer.dtype == ir.DataType.FLOAT16
        and layer.geometry.size in (32, 64)
        and layer.sizes.keys >= LEAST_KEYS_FOR_A_SHIFT
        and all(suits_kernels(each.value) for each in (attention.query, attention.key, attention.value))
    )


def _tiles(layer: Layer) -> list[Tiles]:
    size = layer.geometry.size
    if step := _line_of_keys(layer):
        return [Tiles(64, step, 4, 3), Tiles(128, step, 8, 3)]
    if size > 128:
        return [Tiles(64, 32, 4, 2), Tiles(128, 64, 8, 2)]
    if layer.sizes.keys > _MANY_KEYS:
        return [Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(128, 128, 8, 2)]
    return [Tiles(64, 64, 4, 2), Tiles(128, 64, 8, 3), Tiles(128 if size <= 32 else 64, 32, 4, 3)]


def _line_of_keys(layer: Layer) -> int:
    """The length of the rows of a 2D grid of keys, if a step can be one such row, and else zero."""
    distances = _by_step(layer.bias.distances)
    if len(distances) != 2 or distances[1].key_step != 1 or (length := distances[1].vectors.shape[1]) not in (32, 64):
        return 0
    is_grid = distances[0].key_step == length and distances[0].vectors.shape[1] * length == layer.sizes.keys
    return length if is_grid else 0


def _by_step(distances: Sequence[Distance]) -> list[Distance]:
    return sorted(distances, key=lambda each: -each.key_step)


def _columns(distances: Sequence[Distance]) -> int:
    return tile_for(max((each.vectors.shape[1] for each in distances), default=0))


def _keys(layer: Layer) -> Any:
    value, order = layer.attention.key
    return shape_of(value)[order[-2]]


def _flash(layer: Layer, tiles: Tiles) -> FlashSettings:
    (addend, table, distances), keys = layer.bias, _keys(layer)
    rest = keys % tiles.step if isinstance(keys, int) else tiles.step
    way = FlashSettings(layer.geometry, HALVES[layer.dtype], tiles, rest and tile_for(rest), layer.attention.is_causal)
    if addend:
        way = replace(way, addend=_TYPES[addend.value.dtype], repeats=addend.repeats, by_query=addend.by_query)
        way = replace(way, alignment=1 if known_factor(keys) % CHUNK else CHUNK)
    if table:
        way = replace(way, table="fp32" if table.is_wide else "fp16")
    if distances:
        way = replace(way, distances=len(distances) * _columns(distances), has_marks=not _line_of_keys(layer))
    return way


def _libraries(layer: Layer) -> list[Library]:
    """They would need a bias in full. cuDNN compiles at each size, and flash aligns a causal mask with the last key."""
    attention, sizes = layer.attention, layer.sizes
    samples = max(pairs for pairs, _, _ in shapes_of(attention.query)) // layer.geometry.heads
    if attention.terms or min(sizes.queries, sizes.keys) < 16 or samples > LARGEST_GRID:
        return []
    is_fixed = all(isinstance(size, int) for size in (*shape_of(attention.result), _keys(layer)))
    is_square = shape_of(attention.result)[-2] == _keys(layer)
    return [Library("cudnn")] * (is_fixed and layer.geometry.size <= 128) + [Library("flash")] * (
        is_square or not attention.is_causal
    )


def alone(layer: Layer, way: Way) -> list[ir.Node]:
    """Returns the nodes of a way in a usual call, outside any graph."""
    made: dict[Any, ir.Value] = {}

    def value(dtype: ir.DataType | None, shape: Sequence[Any], origin: Any = None) -> ir.Value:
        return made.setdefault(origin or len(made), ir.val(f"value_{len(made)}", dtype, ir.Shape(shape)))

    def given(item: Source | Addend | np.ndarray) -> ir.Value:
        if isinstance(item, np.ndarray):
            tensor = ir.tensor(item)
            result = value(tensor.dtype, item.shape)
            result.const_value = tensor
            return result
        if isinstance(item, Source):
            return value(layer.dtype, shape_in_use(item), (item.value, item.order))
        is_mask = item.value.dtype == ir.DataType.BOOL
        return value(ir.DataType.FLOAT16 if is_mask else item.value.dtype, usual_shape(item.value))

    if not isinstance(way, ShiftedSettings):
        return _nodes(layer, way, given, value, value(layer.dtype, layer.sizes.result))
    operands = [value(dtype, usual_shape(each)) for each, dtype in _for_a_shift(layer)]
    return [kernel_node(way.kernel(layer.attention.scale), operands, [value(layer.dtype, shape_of(operands[0]))])]


def put(layer: Layer, way: Way) -> None:
    """Replaces an attention with the nodes of a way. Those that it leaves unread stay in the graph."""
    old = layer.attention.result if isinstance(way, ShiftedSettings) else layer.destination
    edit, made = editor_at(old), dict[Any, ir.Value]()

    def given(item: Source | Addend | np.ndarray) -> ir.Value:
        if isinstance(item, np.ndarray):
            return edit.constant(item)
        if isinstance(item, Addend):
            return _as_numbers(edit, item)
        if item.order and item not in made:
            made[item] = edit.transpose(item.value, item.order)
        return made.get(item, item.value)

    new = edit.value(layer.dtype, shape_of(old))
    if isinstance(way, ShiftedSettings):
        operands = [edit.cast(*pair) for pair in _for_a_shift(layer)]
        nodes = [kernel_node(way.kernel(layer.attention.scale), operands, [new])]
    else:
        nodes = _nodes(layer, way, given, edit.value, new)
    for node in nodes:
        edit.insert(node)
    edit.replace_with(new)


def _for_a_shift(layer: Layer) -> list[tuple[ir.Value, ir.DataType]]:
    attention = layer.attention
    values = attention.query.value, attention.key.value, attention.value.value
    return list(zip(values, (layer.dtype, layer.dtype, ir.DataType.BFLOAT16), strict=True))


def _as_numbers(edit: Editor, addend: Addend) -> ir.Value:
    if addend.value.dtype != ir.DataType.BOOL:
        return addend.value
    choices = [np.array(each, np.float16) for each in ((-np.inf, 0) if addend.hides_if else (0, -np.inf))]
    numbers = edit.node("Where", [addend.value, *choices], shape_of(addend.value))
    numbers.dtype = ir.DataType.FLOAT16
    return numbers


def _nodes(
    layer: Layer,
    way: HopperSettings | ShortSettings | FlashSettings | Library,
    given: Callable[[Source | Addend | np.ndarray], ir.Value],
    value: Callable[[ir.DataType, Sequence[Any]], ir.Value],
    result: ir.Value,
) -> list[ir.Node]:
    attention, (addend, table, distances), operands = layer.attention, layer.bias, list(map(given, layer.sources))
    if isinstance(way, Library):
        settings: dict[str, Any] = {"library": way.name, "geometry": layer.geometry.to_json()}
        settings |= {"scale": layer.scale, "is_causal": attention.is_causal}
        return [kernel_node(Operator("fused_attention", settings, channels_last=False), operands, [result])]
    if isinstance(way, HopperSettings | ShortSettings):
        return [kernel_node(way.kernel(layer.scale), operands, [result])]
    nodes, products, marks = [], None, None
    if source := layer.for_distances:
        ordered, queries = _by_step(distances), given(source)
        geometry = replace(layer.geometry, groups=source.groups, query=source.packing)
        lines, steps = tuple(len(each.vectors) for each in ordered), tuple(each.query_step for each in ordered)
        measure = DistanceSettings(geometry, way.half, lines, steps, _columns(ordered))
        products = value(layer.dtype, [shape_of(queries)[0], source.groups * layer.sizes.queries, way.distances])
        inputs = [queries, given(_vectors(ordered))]
        nodes.append(kernel_node(measure.kernel(source.factor / layer.scale), inputs, [products]))
        marks = given(_marks(ordered, layer.sizes.keys)) if way.has_marks else None
    tables = [given(table.values), given(table.slices)] if table else [None, None]
    inputs_of_flash = [*operands, given(addend) if addend else None, *tables, products, marks]
    return [*nodes, kernel_node(way.kernel(layer.scale, attention.gives_zeros), inputs_of_flash, [result])]


def _vectors(distances: Sequence[Distance]) -> np.ndarray:
    """The vectors of all axes' lines, with zeros that fill whole tiles."""
    size = distances[0].vectors.shape[2]
    padding = [
        [(0, 0), (0, _columns(distances) - each.vectors.shape[1]), (0, tile_for(size) - size)] for each in distances
    ]
    return np.concatenate([np.pad(each.vectors, pads) for each, pads in zip(distances, padding, strict=True)])


def _marks(distances: Sequence[Distance], keys: int) -> np.ndarray:
    """A row for each key, with a one at its line of each axis. A product with them adds up the distances."""
    columns, tokens = _columns(distances), np.arange(keys)
    marks = np.zeros((keys, tile_for(len(distances) * columns)), distances[0].vectors.dtype)
    for axis, each in enumerate(distances):
        marks[tokens, axis * columns + tokens // each.key_step % each.vectors.shape[1]] = 1
    return marks
