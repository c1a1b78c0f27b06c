"""Linear layers on rows of tokens. `S` has the constants of the kernel's settings, and `N` the sizes of its launch.

Widths are multiples of 8, which `// 8 * 8` tells the compiler. With a gate, the products alternate between the value
that is activated and its factor, so that one thread holds both.
"""

import triton
import triton.language as tl

_GROUP = tl.constexpr(8)  # tiles of rows that run side by side, and so share their weights in the cache
_SATURATED = tl.constexpr(50.0)  # a square from which on the polynomial is held, since it would turn


@triton.jit
def linear(
    source: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    weights: tl.tensor,
    first: tl.tensor,
    third: tl.tensor,
    fifth: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """`weights` has the scale and the bias in fp32, and then the matrix as [column tile][step][column][term]."""
    S.await_previous_kernel()
    tile, curve = tl.program_id(0), (first, third, fifth)
    group, place = tile // (_GROUP * N.column_tiles), tile % (_GROUP * N.column_tiles)
    height = tl.minimum(N.row_tiles - group * _GROUP, _GROUP)
    start, column_tile = (group * _GROUP + place % height) * S.rows, place // height
    inputs, padded, steps = N.inputs // 8 * 8, N.column_tiles * S.columns, tl.cdiv(N.inputs, S.depth)
    terms, columns = tl.arange(0, S.depth), tl.arange(0, S.columns)
    rows = tl.minimum(tl.arange(0, S.rows), N.tokens - 1 - start)  # the last row stands in for those after it
    source += start.to(tl.int64) * inputs
    matrix = weights + 4 * padded + column_tile.to(tl.int64) * steps * (S.columns * S.depth)
    left, right = rows[:, None] * inputs + terms[None, :], columns[None, :] * S.depth + terms[:, None]
    total = tl.zeros([S.rows, S.columns], tl.float32)
    for step in range(steps):
        if S.is_ragged:
            values = tl.load(source + step * S.depth + left, terms[None, :] < inputs - step * S.depth, 0.0)
        else:
            values = tl.load(source + step * S.depth + left)
        total = tl.dot(values, tl.load(matrix + step * (S.columns * S.depth) + right), total)
    scale = weights.to(tl.pointer_type(tl.float32))
    total += tl.load(scale + padded + column_tile * S.columns + columns)[None, :]
    # In halves, since the sums and a whole tile of the addend would not fit the registers.
    low, high = tl.split(tl.permute(tl.reshape(total, [S.rows, 2, S.columns // 2]), [0, 2, 1]))
    _store(low, addend, result, scale, curve, start, 2 * column_tile, N, S)
    _store(high, addend, result, scale, curve, start, 2 * column_tile + 1, N, S)


@triton.jit
def epilogue(
    source: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    weights: tl.tensor,
    first: tl.tensor,
    third: tl.tensor,
    fifth: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Does what follows the bias, for products that a library gave. `weights` has the scale in fp32."""
    S.await_previous_kernel()
    start, column_tile = tl.program_id(0) // N.column_tiles * S.rows, tl.program_id(0) % N.column_tiles
    inputs, rows = N.inputs // 8 * 8, tl.arange(0, S.rows)[:, None]
    columns = (column_tile * S.columns + tl.arange(0, S.columns))[None, :]
    source += start.to(tl.int64) * inputs
    total = tl.load(source + (rows * inputs + columns), (rows < N.tokens - start) & (columns < inputs)).to(tl.float32)
    _store(
        total, addend, result, weights.to(tl.pointer_type(tl.float32)), (first, third, fifth), start, column_tile, N, S
    )


@triton.jit
def _store(
    total: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    scale: tl.tensor,
    curve: tl.tuple,
    start: tl.tensor,
    column_tile: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """result = activate(total) * factor * scale + addend"""
    if S.gates:
        gate, factor = tl.split(tl.reshape(total, [S.rows, total.shape[1] // 2, 2]))
        values = _activate(gate, curve, S) * factor
    else:
        values = _activate(total, curve, S)
    outputs, rows = N.outputs // 8 * 8, tl.arange(0, S.rows)[:, None]
    columns = column_tile * values.shape[1] + tl.arange(0, values.shape[1])
    corner, offsets = start.to(tl.int64) * outputs, rows * outputs + columns[None, :]
    exists = (rows < N.tokens - start) & (columns[None, :] < outputs)
    if S.adds:
        values = values * tl.load(scale + columns)[None, :] + tl.load(addend + corner + offsets, exists).to(tl.float32)
    tl.store(result + corner + offsets, values.to(result.dtype.element_ty), exists)


@triton.jit
def _activate(x: tl.tensor, curve: tl.tuple, S: tl.constexpr) -> tl.tensor:
    first, third, fifth = curve
    if S.activation == "smooth":
        square, half = tl.minimum(x * x, _SATURATED), 0.5 * x
        x = half * _tanh(x * (first + square * (third + square * fifth))) + half
    elif S.activation == "leaky":
        x = tl.where(x < 0, first * x, x)
    return x


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
