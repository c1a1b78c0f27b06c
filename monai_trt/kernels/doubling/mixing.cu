// Finishes a convolution whose taps along two axes were applied before those axes are doubled. The source has each
// voxel's 3 x 3 results of those taps in turn. They are doubled, shifted and added, one axis after the other.
//
// A thread takes 4 channels of one place in a plane, and goes from plane to plane. A block has LANES by ROWS threads.

constexpr int QUADS = CHANNELS / 4, ROWS = THREADS / LANES;

// Four times the two results at a place, from each tap's values there and at its neighbours. A tap outside counts 0.
__device__ inline float2 mixed(float before0, float own0, float before1, float own1, float after1, float own2,
                               float after2, float has_before, float has_after) {
  return {3 * (has_before * before0 + own1 + own2) + (has_before * own0 + before1 + after2),
          3 * (has_after * after2 + own0 + own1) + (has_after * own2 + before0 + after1)};
}

// Of 4 channels, in two rows of the result.
struct Rows {
  float2 each[4];
};

// `weights` has the bias in fp32.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    mixing(const uint2* __restrict__ source, uint2* __restrict__ result, float* __restrict__ moments,
           const float* __restrict__ weights, float slope, const Sizes n) {
  await_previous_kernel();
  const int lane = threadIdx.x % LANES, row_tiles = (n.rows + ROWS - 1) / ROWS, line = n.columns * QUADS;
  const int inner = blockIdx.x / row_tiles * LANES + lane, quad = inner % QUADS;
  const int wanted = blockIdx.x % row_tiles * ROWS + threadIdx.x / LANES, row = min(wanted, n.rows - 1);
  const int first = blockIdx.y * n.span, last = wanted < n.rows ? min(first + n.span, n.planes) : first;
  const long long plane_size = (long long)n.rows * line;
  source += 9 * (blockIdx.z * plane_size * n.planes + (long long)row * line + inner - quad) + quad;
  result += 4 * blockIdx.z * plane_size * n.planes + 2ll * row * line + inner;
  const long long before = row > 0 ? -9ll * line : 0, after = row < n.rows - 1 ? 9ll * line : 0;

  auto taps_at = [&](int tap, int plane) {
    return source + 9 * plane_size * min(max(plane, 0), n.planes - 1) + 3 * tap * QUADS;
  };
  auto rows_of = [&](int tap, int plane) {
    const uint2 *zero = taps_at(tap, plane), *one = zero + QUADS, *two = one + QUADS;
    const uint2 loaded[] = {zero[before], *zero, one[before], *one, one[after], *two, two[after]};
    Rows rows;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      auto x = [&](int k) {
        const float2 pair = unpack(i / 2 ? loaded[k].y : loaded[k].x);
        return i % 2 ? pair.y : pair.x;
      };
      rows.each[i] = mixed(x(0), x(1), x(2), x(3), x(4), x(5), x(6), before != 0, after != 0);
    }
    return rows;
  };

  const float4 biases = ((const float4*)weights)[quad];
  float4 seen[2] = {};
  Rows before0 = rows_of(0, first - 1), before1 = rows_of(1, first - 1);
  Rows own1 = rows_of(1, first), own2 = rows_of(2, first);
#pragma unroll 1
  for (int plane = first; plane < last; plane++) {
    for (int i = 0; i < 9; i++)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(taps_at(i / 3, plane + 1 + (i >= 3)) + i % 3 * QUADS));
    const Rows own0 = rows_of(0, plane), after1 = rows_of(1, plane + 1), after2 = rows_of(2, plane + 1);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      float values[2][4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        auto x = [&](const Rows& rows) { return side ? rows.each[i].y : rows.each[i].x; };
        const float2 both = mixed(x(before0), x(own0), x(before1), x(own1), x(after1), x(own2), x(after2), plane > 0,
                                  plane < n.planes - 1);
        const float bias = ((const float*)&biases)[i];
        values[0][i] = ACTIVATION(both.x / 16 + bias, slope), values[1][i] = ACTIVATION(both.y / 16 + bias, slope);
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const uint2 pairs = {pack(values[half][0], values[half][1]), pack(values[half][2], values[half][3])};
        result[(2 * plane + half) * 2 * plane_size + side * line] = pairs;
        if (GIVES_MOMENTS) add_to_moments(seen[0], pairs.x), add_to_moments(seen[1], pairs.y);
      }
    }
    before0 = own0, before1 = own1, own1 = after1, own2 = after2;
  }
  if (!GIVES_MOMENTS) return;

  __shared__ float4 partial[ROWS][2 * LANES];
  for (int i = 0; i < 2; i++) partial[threadIdx.x / LANES][2 * lane + i] = seen[i];
  __syncthreads();
  const long long share = ((long long)blockIdx.z * gridDim.y + blockIdx.y) * row_tiles + blockIdx.x % row_tiles;
  if (threadIdx.x >= 8 * LANES) return;
  float total = 0;
  for (int other = 0; other < ROWS; other++) total += ((float*)partial[other])[threadIdx.x];
  moments[8 * (share * line + inner - lane) + threadIdx.x] = total;
}
