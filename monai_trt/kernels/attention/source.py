"""Attention over many tokens with small heads, in Triton.

With small heads the softmax costs more than the matmuls, and much of that goes into tracking each row's maximum.
A softmax is the same under any shift, so this kernel shifts by the maximum over the first keys alone, and keeps the
weights in bf16, which has the range of fp32. Rows for which even that overflows are done again with their true maximum.
"""

import math

import triton
import triton.language as tl

_LARGEST_SUM = tl.constexpr(2.0**100)  # leaves room to multiply by the values


@triton.jit
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    result: tl.tensor,
    no_weights: tl.tensor,
    scale: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Takes (batch, heads, tokens, size) tensors: `value` in bf16, the others in fp16. `scale` is for base 2."""
    head, first = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1), tl.program_id(0) * S.rows
    own, exists = (head * N.queries + first) * S.size + _tile(S.rows, S.size), _are_below(first, S.rows, N.queries)
    rows, start = tl.load(query + own, exists[:, None], 0.0), head * N.keys * S.size
    key, value = key + start, value + start
    mixed, total = _weighted(rows, key, value, scale, _largest(rows, key, 1, N, S) * scale, N, S)
    if tl.sum((total > _LARGEST_SUM).to(tl.int32)) > 0:
        mixed, total = _weighted(rows, key, value, scale, _largest(rows, key, N.keys, N, S) * scale, N, S)
    tl.store(result + own, (mixed / total[:, None]).to(tl.float16), exists[:, None])


@triton.jit
def _tile(tokens: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    return tl.arange(0, tokens)[:, None] * size + tl.arange(0, size)[None, :]


@triton.jit
def _are_below(first: tl.tensor, tokens: tl.constexpr, count: tl.tensor) -> tl.tensor:
    return first + tl.arange(0, tokens) < count


@triton.jit
def _largest(rows: tl.tensor, key: tl.tensor, stop: tl.tensor, N: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Each row's largest score, over the steps that start below `stop`."""
    largest, tile = tl.full([S.rows], -math.inf, tl.float32), _tile(S.step, S.size)
    for start in range(0, stop, S.step):
        exists = _are_below(start, S.step, N.keys)
        scores = tl.dot(rows, tl.trans(tl.load(key + start * S.size + tile, exists[:, None], 0.0)))
        largest = tl.maximum(largest, tl.max(tl.where(exists[None, :], scores, -math.inf), 1))
    return largest


@triton.jit
def _weighted(
    rows: tl.tensor, key: tl.tensor, value: tl.tensor, scale: tl.tensor, shift: tl.tensor, N: tl.tuple, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    mixed, total, tile = tl.zeros([S.rows, S.size], tl.float32), tl.zeros([S.rows], tl.float32), _tile(S.step, S.size)
    whole = N.keys // S.step * S.step
    for start in range(0, whole, S.step):
        weights = tl.exp2(tl.dot(rows, tl.trans(tl.load(key + start * S.size + tile))) * scale - shift[:, None])
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(value + start * S.size + tile), mixed)
        total += tl.sum(weights, 1)
    if whole < N.keys:
        exists, rest = _are_below(whole, S.step, N.keys), whole * S.size + tile
        scores = tl.dot(rows, tl.trans(tl.load(key + rest, exists[:, None], 0.0)))
        weights = tl.where(exists[None, :], tl.exp2(scores * scale - shift[:, None]), 0.0)
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(value + rest, exists[:, None], 0.0), mixed)
        total += tl.sum(weights, 1)
    return mixed, total
