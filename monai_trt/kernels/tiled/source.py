"""A program computes a tile of one sample's result: some voxels by some channels. All sums are in fp32.

Every image has three spatial axes here. Its channels are last if 8 divides them, and else first.
`S` is the kernel's `TiledSettings`, flattened.
"""

import triton
import triton.language as tl


@triton.jit
def dense(
    source: tl.tensor,
    second: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    moments: tl.tensor,
    weights: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A matrix product whose left side is gathered. `second` has further channels, as if it were concatenated."""
    part, voxels, channels = _tile(S)
    total = tl.zeros([S.rows, S.columns], tl.float32)
    total = _multiply(total, source, scale, shift, weights + channels[None, :], voxels, S.inputs, S)
    if S.second_inputs:
        rest = weights + S.first_weights + channels[None, :]
        total = _multiply(total, second, scale, shift, rest, voxels, S.second_inputs, S)
    _finish(total, addend, result, moments, weights, part, voxels, channels, S)


@triton.jit
def depthwise(
    source: tl.tensor,
    second: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    moments: tl.tensor,
    weights: tl.tensor,
    S: tl.constexpr,
) -> None:
    part, voxels, channels = _tile(S)
    source += tl.program_id(2).to(tl.int64) * (S.source_voxels * S.inputs)
    total = tl.zeros([S.rows, S.columns], tl.float32)
    for row in range(S.taps // S.kernel_x):
        for column in tl.static_range(S.kernel_x):
            tap = row * S.kernel_x + column
            places, is_inside = _gathered(voxels[:, None], row // S.kernel_y, row % S.kernel_y, column, S)
            offsets = _offsets(places, channels[None, :], S.source_voxels, S.inputs)
            values = tl.load(source + offsets, is_inside & (channels[None, :] < S.inputs), 0.0)
            total += values.to(tl.float32) * tl.load(weights + tap * S.padded_outputs + channels[None, :]).to(
                tl.float32
            )
    _finish(total, addend, result, moments, weights, part, voxels, channels, S)


@triton.jit
def _tile(S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Programs that read the same voxels are neighbours, so that they share them in the cache."""
    part, block = (
        tl.program_id(0) // (S.padded_outputs // S.columns),
        tl.program_id(0) % (S.padded_outputs // S.columns),
    )
    return part, part * S.rows + tl.arange(0, S.rows), block * S.columns + tl.arange(0, S.columns)


@triton.jit
def _multiply(
    total: tl.tensor,
    source: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    weights: tl.tensor,
    voxels: tl.tensor,
    inputs: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    source += tl.program_id(2).to(tl.int64) * (S.source_voxels * inputs)
    for step in range((S.taps * inputs + S.depth - 1) // S.depth):
        terms = step * S.depth + tl.arange(0, S.depth)
        if inputs % S.depth == 0:  # then a step has one tap, which makes its arithmetic scalar
            tap = step // (inputs // S.depth)
            channels = (step % (inputs // S.depth) * S.depth + tl.arange(0, S.depth))[None, :]
        else:
            tap, channels = terms[None, :] // inputs, terms[None, :] % inputs
        z, y, x = tap // (S.kernel_y * S.kernel_x), tap // S.kernel_x % S.kernel_y, tap % S.kernel_x
        places, is_inside = _gathered(voxels[:, None], z, y, x, S)
        if S.taps * inputs % S.depth:
            is_inside &= tap < S.taps
        values = tl.load(source + _offsets(places, channels, S.source_voxels, inputs), is_inside, 0.0)
        if S.normalises:
            own = tl.program_id(2) * inputs + channels
            normed = _activate(
                values.to(tl.float32) * tl.load(scale + own) + tl.load(shift + own), S.before, S.before_slope
            )
            values = tl.where(is_inside, normed, 0.0).to(values.dtype)
        total = tl.dot(values, tl.load(weights + terms[:, None] * S.padded_outputs), total)
    return total


@triton.jit
def _gathered(
    voxels: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The source's voxel that a tap reads for each of the result's, and whether there is one."""
    first, second, third = voxels // (S.result_y * S.result_x), voxels // S.result_x % S.result_y, voxels % S.result_x
    z, inside_z = _along(first, z * S.dilation_z - S.padding_z, S.stride_z, S.source_z, S.is_transposed)
    y, inside_y = _along(second, y * S.dilation_y - S.padding_y, S.stride_y, S.source_y, S.is_transposed)
    x, inside_x = _along(third, x * S.dilation_x - S.padding_x, S.stride_x, S.source_x, S.is_transposed)
    return (z * S.source_y + y) * S.source_x + x, inside_z & inside_y & inside_x


@triton.jit
def _along(
    index: tl.tensor, reach: tl.tensor, stride: tl.constexpr, size: tl.constexpr, is_transposed: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As an unsigned number, an index below zero is too large as well."""
    if is_transposed:
        spread = (index - reach).to(tl.uint32)
        return (spread // stride).to(tl.int32), (spread < size * stride) & (spread % stride == 0)
    else:
        place = index * stride + reach
        return place, place.to(tl.uint32) < size


@triton.jit
def _offsets(
    voxels: tl.tensor, channels: tl.tensor, voxel_count: tl.constexpr, channel_count: tl.constexpr
) -> tl.tensor:
    if channel_count % 8 == 0:
        return voxels * channel_count + channels
    else:
        return channels * voxel_count + voxels


@triton.jit
def _finish(
    total: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    moments: tl.tensor,
    weights: tl.tensor,
    part: tl.tensor,
    voxels: tl.tensor,
    channels: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The bias, an activation, a sum and another activation. Then the moments of what is stored, for a norm."""
    sample = tl.program_id(2).to(tl.int64)
    bias = (weights + S.all_weights).to(tl.pointer_type(tl.float32))
    total = _activate(total + tl.load(bias + channels)[None, :], S.after, S.after_slope)
    start = sample * (S.result_voxels * S.outputs)
    offsets = _offsets(voxels[:, None], channels[None, :], S.result_voxels, S.outputs)
    is_inside = (voxels[:, None] < S.result_voxels) & (channels[None, :] < S.outputs)
    if S.adds:
        total = _activate(total + tl.load(addend + start + offsets, is_inside).to(tl.float32), S.last, S.last_slope)
    rounded = total.to(result.dtype.element_ty)
    tl.store(result + start + offsets, rounded, is_inside)
    if S.gives_moments:
        values = tl.where(is_inside, rounded.to(tl.float32), 0.0)
        moments += ((sample * S.parts + part) * S.outputs + channels) * 2
        tl.store(moments, tl.sum(values, 0), channels < S.outputs)
        tl.store(moments + 1, tl.sum(values * values, 0), channels < S.outputs)


@triton.jit
def _activate(x: tl.tensor, curve: tl.constexpr, slope: tl.constexpr) -> tl.tensor:
    if curve == "silu":
        x = x * tl.sigmoid(x)
    elif curve == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif curve == "elu":
        x = tl.where(x < 0, slope * (tl.exp(x) - 1), x)
    elif slope != 1:
        x = tl.where(x < 0, slope * x, x)
    return x
