"""Sorts what is added to an attention's scores into the three forms that the kernel reads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from monai_trt.graph.matching import constant, is_a, shape_of
from monai_trt.graph.rewrites.constants import evaluated
from monai_trt.graph.strides import RESHAPES, NoView, Size, Strides, product, quotient, sizes_of
from monai_trt.kernels.attention.pattern import Operand, Term, subscripts
from monai_trt.kernels.nodes import CHUNK, HALVES

_MOST_CONSTANTS = 2**26  # of a term that is worked out during the build, and of a table
_MOST_AXES, _MOST_LINES = 3, 64
_SLICES = "monai_trt.distinct_slices"


class Addend(NamedTuple):
    """A tensor of (slice, query, key). The slices recur, and each serves `repeats` pairs of a sample and a head."""

    value: ir.Value
    hides_if: bool
    repeats: int
    by_query: bool  # or else a slice has one row, for all queries


class Distance(NamedTuple):
    """The products of each query with a vector for each line of the keys' grid, which depends on the query's line."""

    queries: ir.Value
    vectors: np.ndarray  # (query's line, key's line, channel)
    query_step: int  # tokens from one line to the next
    key_step: int


@dataclass(frozen=True)
class Table:
    """The sum of the constant addends. Swin's masks are the same for most windows, so equal slices are kept once."""

    parts: list[np.ndarray]  # each addend's distinct slices
    largest: list[float]  # and its largest finite magnitude
    picks: np.ndarray  # (addend, slice of the table)
    slices: np.ndarray  # the table's slice for each pair of a sample and a head, until they recur

    @property
    def rows(self) -> int:
        """The rows of a slice."""
        return max(part.shape[1] for part in self.parts)

    @property
    def is_wide(self) -> bool:
        """Whether the sums need fp32."""
        return sum(self.largest) > float(np.finfo(np.float16).max)

    @cached_property
    def values(self) -> np.ndarray:
        """The slices, with their rows padded for loads of 16 bytes."""
        total = reduce(np.add, [part[picks] for part, picks in zip(self.parts, self.picks, strict=True)])
        dtype = np.float32 if self.is_wide else np.float16
        return np.pad(total.astype(dtype), [(0, 0), (0, 0), (0, -total.shape[2] % CHUNK)])


class _Slices(NamedTuple):
    distinct: np.ndarray
    largest: float
    indices: np.ndarray  # of each of the addend's slices among the distinct ones


class Bias(NamedTuple):
    """All that is added to the scores."""

    addend: Addend | None = None  # which depends on the inputs
    table: Table | None = None
    distances: tuple[Distance, ...] = ()  # SAM's decomposed relative positions


def bias_of(terms: Sequence[Term], scores: list[Size]) -> Bias:
    """Sorts the terms of scores whose sizes end with the queries and the keys. Raises NoView if they do not fit."""
    distances, addends = list[Distance](), list[Addend]()
    for term in terms:
        try:
            found = [*distances, *_distances(term.path, scores)]
            if len(found) > _MOST_AXES or len({each.queries for each in found}) > 1:
                raise NoView(term)
            distances = found
        except NoView:
            addends.append(_addend(term, scores))
    fixed = [(each, slices) for each in addends if (slices := _distinct_slices(each, scores)) is not None]
    varying = [each for each in addends if each not in [addend for addend, _ in fixed]]
    if len(varying) > 1:
        raise NoView(terms)
    return Bias(varying[0] if varying else None, _table(fixed) if fixed else None, tuple(distances))


def queries_of(distance: Distance) -> Operand:
    """Returns the queries that the vectors multiply, as they were before their tokens became a grid."""
    return Operand(distance.queries, tuple(range(len(shape_of(distance.queries)))))


def _in_scores(path: Sequence[ir.Value], scores: list[Size]) -> Strides:
    """The strides of a term over (pair, query, key). The mask of an Attention node is yet to be broadcast."""
    strides = Strides.along(path)
    if product(*strides.sizes) != product(*scores):
        strides = strides.broadcast(scores)
    return strides.reshaped([product(*scores[:-2]), *scores[-2:]])


def _addend(term: Term, scores: list[Size]) -> Addend:
    path = term.path
    while (node := path[0].producer()) and (source := _unchanged(node)):
        path = (source, *path)
    strides, (queries, keys) = _in_scores(path, scores), scores[-2:]
    pairs, by_query = strides.axes[0], bool(strides.stride(1))
    moving = [index for index, (_, stride) in enumerate(pairs) if stride != 0]
    repeats = product(*(steps for steps, _ in pairs[moving[0] + 1 :])) if moving else 1
    is_dense = strides.stride(2) == 1 and strides.stride(1) in (None, 0, keys) and len(moving) < 2
    is_known = path[0].dtype in (*HALVES, ir.DataType.FLOAT, ir.DataType.BOOL)
    if not (is_dense and is_known and isinstance(repeats, int)):
        raise NoView(term)
    assert all(
        pairs[index][1] == product(queries if by_query else 1, keys) for index in moving
    )  # nothing transposed it
    return Addend(path[0], term.hides_if, repeats, by_query)


def _unchanged(node: ir.Node) -> ir.Value | None:
    """The input of a node that only repeats it, or casts it. In fp16, a mask of -1e9 would become infinite."""
    source = node.inputs[0] if is_a(node, "Cast", "Expand", *RESHAPES) else None
    keeps_kind = source and {source.dtype, node.outputs[0].dtype} <= {*HALVES, ir.DataType.FLOAT}
    return source if keeps_kind or not is_a(node, "Cast") else None


def _distinct_slices(addend: Addend, scores: list[Size]) -> _Slices | None:
    """Returns None for an addend that depends on an input."""
    value, (queries, keys) = addend.value, scores[-2:]
    shape = (-1, queries if addend.by_query else 1, keys)
    known = value.meta.setdefault(_SLICES, {})
    if (shape, addend.hides_if) not in known:
        if (array := evaluated(value, _MOST_CONSTANTS)) is None:
            return None
        if array.dtype == bool:
            array = np.where(array == addend.hides_if, np.float32(-np.inf), np.float32(0))
        slices, seen = array.reshape(tuple(map(int, shape))), dict[bytes, int]()
        firsts = [seen.setdefault(each.tobytes(), index) for index, each in enumerate(slices)]
        kept, indices = np.unique(firsts, return_inverse=True)
        distinct = slices[kept].astype(np.float32)
        known[shape, addend.hides_if] = _Slices(
            distinct, float(np.abs(distinct[np.isfinite(distinct)]).max(initial=0)), indices
        )
    return known[shape, addend.hides_if]


def _table(fixed: list[tuple[Addend, _Slices]]) -> Table:
    pairs = np.arange(math.lcm(*(addend.repeats * len(indices) for addend, (*_, indices) in fixed)))
    picks = [indices[pairs // addend.repeats % len(indices)] for addend, (*_, indices) in fixed]
    distinct, slices = np.unique(picks, axis=1, return_inverse=True)
    table = Table(
        [each.distinct for _, each in fixed],
        [each.largest for _, each in fixed],
        distinct,
        slices.ravel().astype(np.int32),
    )
    if distinct.shape[1] * table.rows * table.parts[0].shape[2] > _MOST_CONSTANTS:
        raise NoView(fixed[0][0].value.name)
    return table


def _distances(path: tuple[ir.Value, ...], scores: list[Size]) -> Iterator[Distance]:
    """Raises NoView unless the term is a sum of nothing else."""
    node = path[0].producer()
    if node and is_a(node, "Add", *RESHAPES):
        for source in filter(None, node.inputs[: 1 + is_a(node, "Add")]):
            yield from _distances((source, *path), scores)
    elif node and subscripts(node) and path[0].dtype in HALVES:
        yield _distance(node, _in_scores(path, scores), scores)
    else:
        raise NoView(path[0].name)


def _distance(node: ir.Node, strides: Strides, scores: list[Size]) -> Distance:
    """An Einsum such as "nyxc,ykc->nyxk", whose last axis is one of the keys' grid."""
    (left, right, result), (grid, weight), (queries, keys) = subscripts(node), node.inputs, scores[-2:]
    vectors, reshape = constant(weight), grid and grid.producer()
    if not (grid and reshape and is_a(reshape, "Reshape") and (source := reshape.inputs[0])) or vectors is None:
        raise NoView(node.name)
    if len(right) != 3 or right[0] not in left[:-1] or (left[-1], result) != (right[2], left[:-1] + right[1]):
        raise NoView(node.name)
    (lines, key_lines, size), pairs = vectors.shape.numpy(), product(*scores[:-2])
    own, *later, channels = sizes_of(grid)[left.index(right[0]) :]
    query_step, rows = product(*later), strides.reshaped([product(pairs, queries), keys])
    strides_of_keys = [stride for _, stride in rows.axes[1]]
    fits = (
        all(isinstance(each, int) for each in (queries, keys, query_step))
        and (own, channels) == (lines, size)
        and key_lines <= _MOST_LINES
        and quotient(queries, lines * query_step) is not None
        and len(sizes_of(source)) > 2
        and sizes_of(source)[-2:] == [queries, size]
        and rows.stride(0) == key_lines
        and [run for run in rows.axes[1] if run[1]] == [(key_lines, 1)]
    )
    if not fits:
        raise NoView(node.name)
    key_step = product(*(steps for steps, _ in rows.axes[1][strides_of_keys.index(1) + 1 :]))
    return Distance(source, vectors.numpy(), query_step, key_step)
