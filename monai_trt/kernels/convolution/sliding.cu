// A depthwise convolution. A thread computes ROWS by STRIP voxels of a plane in two channels, and reads each row of
// their windows once, into registers. Neighbouring threads are neighbouring channels, of which a block has COLUMNS.
// `weights` has the bias and then each tap, as rows of channels in fp32.

constexpr int PAIRS = OUTPUTS / 2, LANES = COLUMNS / 2, TILES = THREADS / LANES, COLUMN_TILES = OUTPUTS / COLUMNS;
constexpr int HEIGHT = (ROWS - 1) * STRIDE_Y + KERNEL_Y, SPAN = (STRIP - 1) * STRIDE_X + KERNEL_X;

// Adds one plane of the windows, whose corner is at `top` and `left`.
__device__ inline void add_plane(float2 (&sums)[ROWS][STRIP], const Pair* __restrict__ source,
                                 const float2* __restrict__ taps, int top, int left, const Sizes& n) {
  source += ((long long)top * n.source_x + left) * PAIRS;
#pragma unroll
  for (int row = 0; row < HEIGHT; row++, source += n.source_x * PAIRS) {
    const unsigned width = (unsigned)(top + row) < (unsigned)n.source_y ? n.source_x : 0;
    float2 values[SPAN];
#pragma unroll
    for (int x = 0; x < SPAN; x++) values[x] = unpack((unsigned)(left + x) < width ? source[x * PAIRS] : 0);
#pragma unroll
    for (int y = 0; y < ROWS; y++) {
      if (row < y * STRIDE_Y || row - y * STRIDE_Y >= KERNEL_Y) continue;
#pragma unroll
      for (int tap = 0; tap < KERNEL_X; tap++) {
        const float2 weight = taps[((row - y * STRIDE_Y) * KERNEL_X + tap) * PAIRS];
#pragma unroll
        for (int x = 0; x < STRIP; x++) {
          const float2 value = values[x * STRIDE_X + tap];
          sums[y][x].x += value.x * weight.x, sums[y][x].y += value.y * weight.y;
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sliding(const Pair* __restrict__ source, const void* no_second, const void* no_scale, const void* no_shift,
            const void* no_addend, Pair* __restrict__ result, float4* __restrict__ moments,
            const float2* __restrict__ weights, float, float slope, float, const Sizes n) {
  await_previous_kernel();
  const unsigned block = blockIdx.x / COLUMN_TILES, pair = blockIdx.x % COLUMN_TILES * LANES + threadIdx.x % LANES;
  const unsigned tile = block * TILES + threadIdx.x / LANES, band = DIVIDED(tile, n.strips);
  const int z = DIVIDED(band, n.bands), top = (band - z * n.bands) * ROWS, left = (tile - band * n.strips) * STRIP;
  float4 seen = {};
  if (z < n.result_z) {
    float2 sums[ROWS][STRIP];
#pragma unroll
    for (int i = 0; i < ROWS * STRIP; i++) sums[i / STRIP][i % STRIP] = weights[pair];
#pragma unroll 1
    for (int tap = 0; tap < KERNEL_Z; tap++)
      if (const unsigned plane = z * STRIDE_Z - PADDING_Z + tap; plane < n.source_z)
        add_plane(sums, source + ((long long)blockIdx.z * n.source_z + plane) * n.source_y * n.source_x * PAIRS + pair,
                  weights + (1 + tap * KERNEL_Y * KERNEL_X) * PAIRS + pair, top * STRIDE_Y - PADDING_Y,
                  left * STRIDE_X - PADDING_X, n);

    result += ((((long long)blockIdx.z * n.result_z + z) * n.result_y + top) * n.result_x + left) * PAIRS + pair;
#pragma unroll
    for (int y = 0; y < ROWS; y++, result += n.result_x * PAIRS)
#pragma unroll
      for (int x = 0; x < STRIP; x++)
        if (top + y < n.result_y && left + x < n.result_x) {
          const Pair rounded = result[x * PAIRS] = pack(AFTER(sums[y][x].x, slope), AFTER(sums[y][x].y, slope));
          if (GIVES_MOMENTS) add_to_moments(seen, rounded);
        }
  }
  if (!GIVES_MOMENTS) return;
  __shared__ float4 all[THREADS];
  all[threadIdx.x] = seen;
  __syncthreads();
  if (threadIdx.x >= LANES) return;
  for (int i = threadIdx.x + LANES; i < THREADS; i += LANES)
    seen.x += all[i].x, seen.y += all[i].y, seen.z += all[i].z, seen.w += all[i].w;
  moments[((long long)blockIdx.z * (gridDim.x / COLUMN_TILES) + block) * PAIRS + pair] = seen;
}
