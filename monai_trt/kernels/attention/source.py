"""Attention over many tokens with small heads, in Triton.

With small heads the softmax costs more than the products, and much of that goes into tracking each row's maximum.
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
    scale: tl.constexpr,
    queries: tl.constexpr,
    keys: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Takes (batch, heads, tokens, size) tensors: `value` in bf16, the others in fp16. `scale` is for base 2."""
    first_row = (tl.program_id(2).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * block
    tile = tl.arange(0, block)[:, None] * size + tl.arange(0, size)[None, :]
    head = first_row // queries * keys * size
    rows, key, value = tl.load(query + first_row * size + tile), key + head, value + head

    shift = _largest(rows, key, tile, block, size, block) * scale
    mixed, total = _weighted(rows, key, value, tile, scale, shift, keys, size, block)
    if tl.sum((total > _LARGEST_SUM).to(tl.int32)) > 0:
        shift = _largest(rows, key, tile, keys, size, block) * scale
        mixed, total = _weighted(rows, key, value, tile, scale, shift, keys, size, block)
    tl.store(result + first_row * size + tile, (mixed / total[:, None]).to(tl.float16))


@triton.jit
def _largest(
    rows: tl.tensor, key: tl.tensor, tile: tl.tensor, keys: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    largest = tl.full([block], -math.inf, tl.float32)
    for start in range(0, keys, block):
        largest = tl.maximum(largest, tl.max(tl.dot(rows, tl.trans(tl.load(key + start * size + tile))), 1))
    return largest


@triton.jit
def _weighted(
    rows: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    tile: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    keys: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    mixed, total = tl.zeros([block, size], tl.float32), tl.zeros([block], tl.float32)
    for start in range(0, keys, block):
        weights = tl.exp2(tl.dot(rows, tl.trans(tl.load(key + start * size + tile))) * scale - shift[:, None])
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(value + start * size + tile), mixed)
        total += tl.sum(weights, 1)
    return mixed, total
