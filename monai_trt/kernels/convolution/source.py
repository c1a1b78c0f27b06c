"""A program computes a tile of one phase of one sample's result: some voxels by some channels.

An image's channels are last if 8 divides them, and else first. `S` has the constants of the kernel's `Variant`,
and `N` the sizes of its `Schedule`.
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
    before_slope: tl.tensor,
    after_slope: tl.tensor,
    last_slope: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """A matmul whose left side is gathered. `second` has further channels, as if it were concatenated."""
    S.await_previous_kernel()
    tile, voxels, channels = _tile(S)
    phase, step = _phase(tile, S), S.depth * S.padded_outputs
    matrix = weights + 2 * S.padded_outputs + phase * (S.first_steps + S.second_steps) * step + channels[None, :]
    total = tl.zeros([S.rows, S.columns], tl.float32)
    total = _multiply(
        total, source, scale, shift, before_slope, matrix, voxels, phase, S.first_inputs, S.first_steps, N, S
    )
    if S.second_inputs:
        scale, shift, matrix = scale + S.first_inputs, shift + S.first_inputs, matrix + S.first_steps * step
        total = _multiply(
            total, second, scale, shift, before_slope, matrix, voxels, phase, S.second_inputs, S.second_steps, N, S
        )
    if S.is_split:
        places, is_inside = _scattered(voxels, phase, N, S)
        share = (tl.program_id(2) * N.splits + tl.program_id(1)).to(tl.int64) * N.result_voxels
        tl.store(result + (share + places) * S.padded_outputs + channels[None, :], total, is_inside)
    else:
        _finish(total, addend, result, moments, weights, after_slope, last_slope, tile, voxels, channels, N, S)


@triton.jit
def finish(
    source: tl.tensor,
    second: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    addend: tl.tensor,
    result: tl.tensor,
    moments: tl.tensor,
    weights: tl.tensor,
    before_slope: tl.tensor,
    after_slope: tl.tensor,
    last_slope: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Adds up the splits of another kernel, and does what follows the sums."""
    S.await_previous_kernel()
    tile, voxels, channels = _tile(S)
    total = tl.zeros([S.rows, S.columns], tl.float32)
    for first in range(0, N.splits, 8):
        for index in tl.static_range(8):  # whose loads are in flight together
            share = (tl.program_id(2) * N.splits + first + index).to(tl.int64) * N.result_voxels
            exists = voxels < tl.where(first + index < N.splits, N.result_voxels, 0)
            total += tl.load(source + (share + voxels) * S.inputs + channels[None, :], exists, 0.0)
    _finish(total, addend, result, moments, weights, after_slope, last_slope, tile, voxels, channels, N, S)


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
    before_slope: tl.tensor,
    after_slope: tl.tensor,
    last_slope: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """A convolution of each channel by itself."""
    S.await_previous_kernel()
    tile, voxels, channels = _tile(S)
    phase = _phase(tile, S)
    source += tl.program_id(2).to(tl.int64) * N.source_voxels * S.inputs
    taps = weights + (2 + phase * S.taps) * S.padded_outputs + channels[None, :]
    total = tl.zeros([S.rows, S.columns], tl.float32)
    windows = _windows(voxels, phase, N, S)
    for row in range(S.taps // S.kernel_x):
        z, y = _wide(row) // S.kernel_y, _wide(row) % S.kernel_y
        for column in tl.static_range(S.kernel_x):
            places, is_inside = _gathered(windows, z, y, column, N, S)
            offsets = _offsets(places, channels[None, :], N.source_voxels, S.inputs, S.has_huge_source)
            values = tl.load(source + offsets, is_inside & (channels[None, :] < S.inputs), 0.0)
            weight = tl.load(taps + (row * S.kernel_x + column) * S.padded_outputs)
            total += values.to(tl.float32) * weight.to(tl.float32)
    _finish(total, addend, result, moments, weights, after_slope, last_slope, tile, voxels, channels, N, S)


@triton.jit
def _tile(S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Programs that read the same voxels are neighbours, so that they share them in the cache."""
    tile = tl.program_id(0) // (S.padded_outputs // S.columns)
    channels = tl.program_id(0) % (S.padded_outputs // S.columns) * S.columns + tl.arange(0, S.columns)
    return tile, (tile // S.phases * S.rows + tl.arange(0, S.rows))[:, None], channels


@triton.jit
def _phase(tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return _wide(tile % S.phases) if S.phases > 1 else 0


@triton.jit
def _wide(index: tl.tensor) -> tl.tensor:
    """Adds zero, to hide the index's range. Small ones would be divided in pairs of 16 bits, with wrong results."""
    return index + tl.program_id(0) // tl.num_programs(0)


@triton.jit
def _multiply(
    total: tl.tensor,
    source: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    slope: tl.tensor,
    matrix: tl.tensor,
    voxels: tl.tensor,
    phase: tl.tensor,
    inputs: tl.constexpr,
    steps: tl.constexpr,
    N: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:
    source += tl.program_id(2).to(tl.int64) * N.source_voxels * inputs
    if S.is_split:
        first = _divided(steps * tl.program_id(1), N.splits_factor, N.splits_shift)
        last = _divided(steps * (tl.program_id(1) + 1), N.splits_factor, N.splits_shift)
    else:
        first, last = 0, steps
    windows = _windows(voxels, phase, N, S)
    for count in range(first, last):
        step = _wide(count)
        terms = step * S.depth + tl.arange(0, S.depth)
        if S.taps == 1:
            tap, channels = 0, terms[None, :]
        elif inputs % S.depth == 0:  # then a step has one tap, which makes its arithmetic scalar
            tap = step // (inputs // S.depth)
            channels = (step % (inputs // S.depth) * S.depth + tl.arange(0, S.depth))[None, :]
        else:
            tap, channels = terms[None, :] // inputs, terms[None, :] % inputs
        z, y, x = tap // (S.kernel_y * S.kernel_x), tap // S.kernel_x % S.kernel_y, tap % S.kernel_x
        places, is_inside = _gathered(windows, z, y, x, N, S)
        if S.taps * inputs % S.depth:
            is_inside &= terms[None, :] < S.taps * inputs
        offsets = _offsets(places, channels, N.source_voxels, inputs, S.has_huge_source)
        values = tl.load(source + offsets, is_inside, 0.0)
        if S.normalises:
            own, exists = tl.program_id(2) * (N.scale_step // 8 * 8) + channels, channels < inputs
            scaled = values.to(tl.float32) * tl.load(scale + own, exists) + tl.load(shift + own, exists)
            values = tl.where(is_inside, _activate(scaled, S.before, slope), 0.0).to(values.dtype)
        total = tl.dot(values, tl.load(matrix + terms[:, None] * S.padded_outputs), total)
    return total


@triton.jit
def _coordinates(index: tl.tensor, height: tl.constexpr, width: tl.constexpr) -> tuple[tl.tensor, ...]:
    return index // (height * width), index // width % height, index % width


@triton.jit
def _divided(index: tl.tensor, factor: tl.tensor, shift: tl.tensor) -> tl.tensor:
    index = index.to(tl.uint32)
    return ((tl.umulhi(index, factor.to(tl.uint32)) + index) >> shift.to(tl.uint32)).to(tl.int32)


@triton.jit
def _in_grid(voxels: tl.tensor, N: tl.tuple) -> tuple[tl.tensor, ...]:
    row = _divided(voxels, N.grid_x_factor, N.grid_x_shift)
    plane = _divided(row, N.grid_y_factor, N.grid_y_shift)
    return plane, row - plane * N.grid_y, voxels - row * N.grid_x


@triton.jit
def _windows(voxels: tl.tensor, phase: tl.tensor, N: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each of the phase's voxels, the source's at its first tap, and a bit for each z, y and x that exists."""
    if S.is_pointwise:
        return voxels, voxels < N.source_voxels
    else:
        z, y, x = _in_grid(voxels, N)
        phase_z, phase_y, phase_x = _coordinates(phase, S.spread_y, S.spread_x)
        z = z * S.stride_z - S.padding_z + (phase_z + S.lead_z) // S.spread_z
        y = y * S.stride_y - S.padding_y + (phase_y + S.lead_y) // S.spread_y
        x = x * S.stride_x - S.padding_x + (phase_x + S.lead_x) // S.spread_x
        bits = _inside(z, N.source_z, S.kernel_z, S.dilation_z, 0, S)
        bits |= _inside(y, N.source_y, S.kernel_y, S.dilation_y, S.kernel_z, S)
        bits |= _inside(x, N.source_x, S.kernel_x, S.dilation_x, S.kernel_z + S.kernel_y, S)
        return (z * N.source_y + y) * N.source_x + x, bits


@triton.jit
def _inside(
    start: tl.tensor, size: tl.tensor, taps: tl.constexpr, dilation: tl.constexpr, first: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    bits = tl.zeros_like(start).to(_bit(0, S).dtype)
    for tap in tl.static_range(taps):
        bits |= tl.where(_is_below(start + tap * dilation, size), _bit(first + tap, S), 0)
    return bits


@triton.jit
def _bit(index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.full([], 1, tl.int32 if S.kernel_z + S.kernel_y + S.kernel_x < 32 else tl.int64) << index


@triton.jit
def _gathered(
    windows: tl.tuple, z: tl.tensor, y: tl.tensor, x: tl.tensor, N: tl.tuple, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The source's voxel that a tap reads in each window, and whether there is one."""
    first, bits = windows
    if S.is_pointwise:
        return first, bits
    else:
        needed = _bit(z, S) | _bit(S.kernel_z + y, S) | _bit(S.kernel_z + S.kernel_y + x, S)
        offset = (z * S.dilation_z * N.source_y + y * S.dilation_y) * N.source_x + x * S.dilation_x
        return first + offset, (needed & ~bits) == 0


@triton.jit
def _is_below(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """As an unsigned number, an index below zero is too large as well."""
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def _scattered(voxels: tl.tensor, phase: tl.tensor, N: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The result's voxel for each of the phase's, and whether there is one."""
    if S.phases == 1:
        return voxels, voxels < _result_voxels(N, S)
    else:
        z, y, x = _in_grid(voxels, N)
        phase_z, phase_y, phase_x = _coordinates(phase, S.spread_y, S.spread_x)
        z, y, x = z * S.spread_z + phase_z, y * S.spread_y + phase_y, x * S.spread_x + phase_x
        return (z * N.result_y + y) * N.result_x + x, (z < N.result_z) & (y < N.result_y) & (x < N.result_x)


@triton.jit
def _result_voxels(N: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The compiler stores 8 voxels of a channel at once if it sees that each channel is aligned."""
    return N.result_voxels // 8 * 8 if S.has_aligned_channels else N.result_voxels


@triton.jit
def _offsets(
    voxels: tl.tensor, channels: tl.tensor, voxel_count: tl.tensor, channel_count: tl.constexpr, is_huge: tl.constexpr
) -> tl.tensor:
    if is_huge:
        voxels, channels = voxels.to(tl.int64), channels.to(tl.int64)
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
    after_slope: tl.tensor,
    last_slope: tl.tensor,
    tile: tl.tensor,
    voxels: tl.tensor,
    channels: tl.tensor,
    N: tl.tuple,
    S: tl.constexpr,
) -> None:
    """The bias, an activation, a sum and another activation. Then the moments of what is stored, for a norm."""
    sample, exists = tl.program_id(2).to(tl.int64), channels < S.outputs
    bias = tl.load(weights.to(tl.pointer_type(tl.float32)) + channels)
    total = _activate(total + bias[None, :], S.after, after_slope)
    places, is_inside = _scattered(voxels, _phase(tile, S), N, S)
    is_inside &= exists[None, :]
    start = sample * _result_voxels(N, S) * S.outputs
    offsets = _offsets(places, channels[None, :], _result_voxels(N, S), S.outputs, S.has_huge_result)
    if S.broadcasts:
        total += tl.load(addend + sample * S.outputs + channels, exists).to(tl.float32)[None, :]
    elif S.adds:
        total += tl.load(addend + start + offsets, is_inside).to(tl.float32)
    rounded = _activate(total, S.last, last_slope).to(result.dtype.element_ty)
    tl.store(result + start + offsets, rounded, is_inside)
    if S.gives_moments:
        values = tl.where(is_inside, rounded.to(tl.float32), 0.0)
        partials = tl.num_programs(0) // (S.padded_outputs // S.columns)
        moments += ((sample * partials + tile) * S.outputs + channels) * 2
        tl.store(moments, tl.sum(values, 0), exists)
        tl.store(moments + 1, tl.sum(values * values, 0), exists)


@triton.jit
def _activate(x: tl.tensor, activation: tl.constexpr, slope: tl.tensor) -> tl.tensor:
    if activation == "silu":
        x = 0.5 * x * _tanh(0.5 * x) + 0.5 * x
    elif activation == "gelu":  # as in linear/layer.py
        square = tl.minimum(x * x, 50.0)
        x = 0.5 * x * _tanh(x * (0.797507884 + square * (0.0370056460 - square * 0.000351516788))) + 0.5 * x
    elif activation == "elu":
        x = tl.where(x < 0, slope * (tl.exp(x) - 1), x)
    elif activation == "clip":
        x = tl.where(x < 0, 0.0, tl.where(x > slope, slope, x))
    elif activation == "hardswish":
        x = x * tl.minimum(tl.maximum(x * (1 / 6) + 0.5, 0.0), 1.0)
    elif activation == "leaky":
        x = tl.where(x < 0, slope * x, x)
    return x


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
