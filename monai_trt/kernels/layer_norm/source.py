"""A program holds some whole tokens in its registers, so the variance comes from their distances to the mean."""

import triton
import triton.language as tl


@triton.jit
def layer_norm(
    source: tl.tensor, result: tl.tensor, weights: tl.tensor, epsilon: tl.tensor, N: tl.tuple, S: tl.constexpr
) -> None:
    """`weights` has the norm's scale and its bias, each padded to the tile's columns."""
    S.await_previous_kernel()
    corner, offsets, exists = _tile(N, S)
    values = tl.load(source + corner + offsets, exists, 0.0).to(tl.float32)
    normed = _normalised(values, exists, weights, epsilon, N, S)
    tl.store(result + corner + offsets, normed.to(result.dtype.element_ty), exists)


@triton.jit
def sum_and_norm(
    source: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    total: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Gives the norm of source * scale + addend, and that sum. Its scale is the third row of `weights`."""
    S.await_previous_kernel()
    corner, offsets, exists = _tile(N, S)
    values = tl.load(source + corner + offsets, exists, 0.0).to(tl.float32)
    others = tl.load(addend + corner + offsets, exists, 0.0).to(tl.float32)
    rounded = (values * _row(weights, 2, S) + others).to(total.dtype.element_ty)
    tl.store(total + corner + offsets, rounded, exists)
    normed = _normalised(rounded.to(tl.float32), exists, weights, epsilon, N, S)
    tl.store(result + corner + offsets, normed.to(result.dtype.element_ty), exists)


@triton.jit
def _tile(N: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The last tokens go first, since the kernel before has left them in the cache."""
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * S.rows
    width = N.width // 8 * 8  # which tells the compiler that rows are aligned
    rows, columns = tl.arange(0, S.rows)[:, None], tl.arange(0, S.columns)[None, :]
    return start.to(tl.int64) * width, rows * width + columns, (rows < N.tokens - start) & (columns < width)


@triton.jit
def _row(weights: tl.tensor, index: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return tl.load(weights + index * S.columns + tl.arange(0, S.columns))[None, :]


@triton.jit
def _normalised(
    values: tl.tensor, exists: tl.tensor, weights: tl.tensor, epsilon: tl.tensor, N: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    if S.centres:
        values = tl.where(exists, values - (tl.sum(values, 1) / N.width)[:, None], 0.0)
    factor = tl.rsqrt(tl.sum(values * values, 1) / N.width + epsilon)
    return values * factor[:, None] * _row(weights, 0, S) + _row(weights, 1, S)
