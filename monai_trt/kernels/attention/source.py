"""Attention in Triton.

`flash` takes any attention. It keeps each row's largest score up to date, as FlashAttention does.

`attend` is for many tokens with small heads. There the softmax costs more than the matmuls, and much of that goes into
tracking the maximum. A softmax is the same under any shift, so it shifts by the maximum over the first keys alone, and
keeps the weights in bf16, which has the range of fp32. Rows for which even that overflows are done again.
"""

import math

import triton
import triton.language as tl

_LARGEST_SUM = tl.constexpr(2.0**100)  # leaves room to multiply by the values
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite first maximum, so that hidden keys give no NaN
_LOG2_E = tl.constexpr(math.log2(math.e))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with it has a rounded number in its lowest bits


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
    S.await_previous_kernel()
    head, first = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1), tl.program_id(0) * S.rows
    own, exists = (head * N.queries + first) * S.size + _tile(S.rows, S.size), _are_below(first, S.rows, N.queries)
    rows, start = tl.load(query + own, exists[:, None], 0.0), head * N.keys * S.size
    key, value = key + start, value + start
    mixed, total = _weighted(rows, key, value, scale, _largest(rows, key, 1, N, S) * scale, S.polynomials, N, S)
    if tl.sum((total > _LARGEST_SUM).to(tl.int32)) > 0:
        mixed, total = _weighted(rows, key, value, scale, _largest(rows, key, N.keys, N, S) * scale, 0, N, S)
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
    rows: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    polynomials: tl.constexpr,
    N: tl.tuple,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    mixed, total, tile = tl.zeros([S.rows, S.size], tl.float32), tl.zeros([S.rows], tl.float32), _tile(S.step, S.size)
    whole, ones = N.keys // S.step * S.step, tl.full([S.step, 16], 1.0, tl.bfloat16)
    totals = tl.zeros([S.rows, 16], tl.float32)
    for start in range(0, whole, S.step):
        exponents = tl.dot(rows, tl.trans(tl.load(key + start * S.size + tile))) * scale - shift[:, None]
        weights = tl.exp2(exponents)
        if polynomials:  # each thread has the same of these columns, so the compiler keeps only one side of each
            weights = tl.where((tl.arange(0, S.step) // 8 % 8 < polynomials)[None, :], _power(exponents), weights)
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(value + start * S.size + tile), mixed)
        if polynomials:  # they keep the adders busy, so the matrix unit sums
            totals = tl.dot(weights.to(tl.bfloat16), ones, totals)
        else:
            total += tl.sum(weights, 1)
    if polynomials:
        total = tl.max(totals, 1)
    if whole < N.keys:
        exists, rest = _are_below(whole, S.step, N.keys), whole * S.size + tile
        scores = tl.dot(rows, tl.trans(tl.load(key + rest, exists[:, None], 0.0)))
        weights = tl.where(exists[None, :], tl.exp2(scores * scale - shift[:, None]), 0.0)
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(value + rest, exists[:, None], 0.0), mixed)
        total += tl.sum(weights, 1)
    return mixed, total


@triton.jit
def _power(exponents: tl.tensor) -> tl.tensor:
    """Powers of two to within 1e-4, without the exponential unit. NaN gives a huge one, and so a second pass."""
    exponents = tl.maximum(tl.minimum(exponents, 126.0), -125.0)
    rounded = exponents + _ROUNDER
    rest = exponents - (rounded - _ROUNDER)
    power = ((0.05517162 * rest + 0.24261113) * rest + 0.69326099) * rest + 0.99992807
    return (power.to(tl.int32, bitcast=True) + (rounded.to(tl.int32, bitcast=True) << 23)).to(tl.float32, bitcast=True)


@triton.jit
def flash(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    addend: tl.tensor,
    table: tl.tensor,
    slices: tl.tensor,
    distances: tl.tensor,
    marks: tl.tensor,
    result: tl.tensor,
    no_weights: tl.tensor,
    scale: tl.tensor,
    empty_total: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """A block computes some queries of one head, whose channels are a `main` tile and an `extra` one.

    A query that sees no key is divided by `empty_total`: one gives zeros, and zero gives NaN.
    """
    S.await_previous_kernel()
    pair, first = tl.program_id(2).to(tl.uint32) * tl.num_programs(1) + tl.program_id(1), tl.program_id(0) * S.rows
    sample, head = (pair // tl.cast(N.heads, tl.uint32)).to(tl.int64), (pair % tl.cast(N.heads, tl.uint32)).to(tl.int32)
    query += (sample * N.query_sample + (head * N.query_head + N.query_first)) * 8
    key += (sample * N.key_sample + (head * N.key_head + N.key_first)) * 8
    value += (sample * N.value_sample + (head * N.value_head + N.value_first)) * 8
    own = tl.minimum(first + tl.arange(0, S.rows), N.queries - 1)  # rows past the end repeat the last

    rows = _channels(query, own * N.query_token * 8, 0, S.main, S.size)
    extra_rows, near, lines = rows, rows, own
    if S.extra:
        extra_rows = _channels(query, own * N.query_token * 8, S.main, S.extra, S.size)
    if S.has_addend:
        row = N.keys // S.alignment * S.alignment
        index = (pair // tl.cast(N.repeats, tl.uint32) % tl.cast(N.addends, tl.uint32)).to(tl.int64)
        addend += (index * N.queries if S.by_query else index) * row
    if S.has_table:
        table += tl.load(slices + pair % tl.cast(N.period, tl.uint32)) * N.table_rows * _padded(N.keys)
    if S.distances:
        distances += pair.to(tl.int64) * N.queries * S.distances
        lines = own * S.distances
        if S.has_marks:
            near = _channels(distances, lines, 0, S.marks, S.distances)
        else:
            near = _channels(distances, lines, S.distances // 2, S.step, S.distances).to(tl.float32)
    given = rows, extra_rows, near, own, lines, key, value, addend, table, distances, marks, scale

    largest, total = tl.full([S.rows], _LOWEST, tl.float32), tl.zeros([S.rows], tl.float32)
    mixed, extra = tl.zeros([S.rows, S.main], tl.float32), tl.zeros([S.rows, S.extra if S.extra else 16], tl.float32)
    whole = N.keys // S.step * S.step
    if S.tail:  # it comes first, so that its loads wait together with the queries'
        largest, total, mixed, extra = _step(largest, total, mixed, extra, given, whole, S.tail, True, N, S)
    if S.is_causal:
        whole = tl.minimum(whole, first + S.rows)
    for start in range(0, whole, S.step):
        largest, total, mixed, extra = _step(largest, total, mixed, extra, given, start, S.step, False, N, S)

    share, tokens = (1 / tl.where(total == 0, empty_total, total))[:, None], first + tl.arange(0, S.rows)
    result += (sample * N.result_sample + head * N.result_head) * 8 + (tokens * N.result_token * 8)[:, None]
    _store(result, mixed * share, tokens < N.queries, 0, S.main, S.size)
    if S.extra:
        _store(result, extra * share, tokens < N.queries, S.main, S.extra, S.size)


@triton.jit
def _step(
    largest: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    extra: tl.tensor,
    given: tl.tuple,
    start: tl.tensor,
    count: tl.constexpr,
    is_tail: tl.constexpr,
    N: tl.tuple,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Takes `count` more keys into the rows' largest scores, their totals of weights, and their weighted values."""
    rows, extra_rows, near, own, lines, key, value, addend, table, distances, marks, scale = given
    tokens = start + tl.arange(0, count)
    read = tl.minimum(tokens, N.keys - 1) if is_tail else tokens
    keys = tl.trans(_channels(key, read * N.key_token * 8, 0, S.main, S.size))
    scores = tl.dot(rows, keys, near) if S.distances and not S.has_marks else tl.dot(rows, keys)
    if S.extra:
        scores = tl.dot(extra_rows, tl.trans(_channels(key, read * N.key_token * 8, S.main, S.extra, S.size)), scores)
    if S.has_marks:
        scores = tl.dot(near, tl.trans(_channels(marks, read * S.marks, 0, S.marks, S.marks)), scores)
    common = tl.zeros([S.rows], tl.float32)  # what all of a row's scores are yet to get
    if S.distances and not S.has_marks:
        common = tl.load(distances + lines + start // S.step).to(tl.float32) * scale

    if S.has_addend or S.has_table:
        scores, scale = scores * scale, 1.0
    if S.has_addend:
        row = N.keys // S.alignment * S.alignment
        if S.by_query:
            scores += _columns(addend + (own * row)[:, None], tokens, row, is_tail)
        else:
            scores += _columns(addend, tokens, row, is_tail)
    if S.has_table:
        starts = tl.minimum(own, N.table_rows - 1) * _padded(N.keys)
        scores += _columns(table + starts[:, None], tokens, _padded(N.keys), is_tail)
    if is_tail:
        scores = tl.where((tokens < N.keys)[None, :], scores, -math.inf)
    if S.is_causal:
        scores = tl.where(tokens[None, :] <= own[:, None], scores, -math.inf)

    if S.is_wide:  # a mask may be the lowest number, which no factor above one may meet before the shift
        new = tl.maximum(largest, tl.max(scores, 1) + common)
        weights, decay = tl.exp2((scores - (new - common)[:, None]) * _LOG2_E), tl.exp2((largest - new) * _LOG2_E)
    else:
        new = tl.maximum(largest, (tl.max(scores, 1) * scale + common) * _LOG2_E)
        weights = tl.exp2(scores * (scale * _LOG2_E) - (new - common * _LOG2_E)[:, None])
        decay = tl.exp2(largest - new)
    narrow, offsets = weights.to(rows.dtype), read * N.value_token * 8
    mixed = tl.dot(narrow, _channels(value, offsets, 0, S.main, S.size), mixed * decay[:, None])
    if S.extra:
        extra = tl.dot(narrow, _channels(value, offsets, S.main, S.extra, S.size), extra * decay[:, None])
    return new, total * decay + tl.sum(weights, 1), mixed, extra


@triton.jit
def _padded(keys: tl.tensor) -> tl.tensor:
    return (keys + 7) // 8 * 8


@triton.jit
def _channels(
    pointer: tl.tensor, offsets: tl.tensor, first: tl.constexpr, count: tl.constexpr, size: tl.constexpr
) -> tl.tensor:
    """Some channels of the rows at these offsets, with zeros from `size` on."""
    channels = first + tl.arange(0, count)[None, :]
    if first + count > size:
        tile = tl.load(pointer + (offsets[:, None] + channels), channels < size, 0.0)
    else:
        tile = tl.load(pointer + (offsets[:, None] + channels))
    return tile


@triton.jit
def _columns(rows: tl.tensor, tokens: tl.tensor, end: tl.tensor, is_tail: tl.constexpr) -> tl.tensor:
    columns = tokens[None, :]
    tile = tl.load(rows + columns, columns < end, 0.0) if is_tail else tl.load(rows + columns)
    return tile.to(tl.float32)


@triton.jit
def _store(
    rows: tl.tensor, tile: tl.tensor, exists: tl.tensor, first: tl.constexpr, count: tl.constexpr, size: tl.constexpr
) -> None:
    channels = first + tl.arange(0, count)[None, :]
    tl.store(rows + channels, tile.to(rows.dtype.element_ty), exists[:, None] & (channels < size))


@triton.jit
def measure(
    query: tl.tensor,
    vectors: tl.tensor,
    result: tl.tensor,
    no_weights: tl.tensor,
    factor: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Multiplies queries by the vectors of relative positions. A block's queries share one line of the grid."""
    S.await_previous_kernel()
    line = tl.program_id(1)
    axis = (line >= N.lines_0).to(tl.int32) + (line >= N.lines_0 + N.lines_1).to(tl.int32)
    lines = tl.where(axis == 0, N.lines_0, tl.where(axis == 1, N.lines_1, N.lines_2))
    step = tl.where(axis == 0, N.step_0, tl.where(axis == 1, N.step_1, N.step_2))
    place = line - tl.where(axis > 0, N.lines_0, 0) - tl.where(axis > 1, N.lines_1, 0)
    members, count = tl.program_id(0) * S.rows + tl.arange(0, S.rows), N.queries // lines * N.groups
    member = tl.minimum(members, count - 1)
    pair, along = tl.program_id(2) * N.groups + member % N.groups, member // N.groups
    token = (along // step * lines + place) * step + along % step

    within = pair % N.heads * N.query_head + token * N.query_token + N.query_first
    rows = _channels(query, ((pair // N.heads).to(tl.int64) * N.query_sample + within) * 8, 0, S.main, S.size)
    own = tl.load(vectors + line * (S.columns * S.main) + _tile(S.columns, S.main))
    result += (((pair.to(tl.int64) * N.queries + token) * S.axes + axis) * S.columns)[:, None]
    _store(result, tl.dot(rows, tl.trans(own)) * factor, members < count, 0, S.columns, S.columns)
