// A depthwise convolution of planes, with stride 1. A thread computes ROWS by STRIP voxels of two channels, and
// reads each row of their windows once, into registers. A warp's threads are neighbouring channels.
// `weights` has the bias and then each tap, as rows of channels in fp32.

constexpr int PAIRS = OUTPUTS / 2, SPAN = STRIP + KERNEL_X - 1;

extern "C" __global__ void __launch_bounds__(THREADS)
    sliding(const Pair* __restrict__ source, const void* no_second, const void* no_scale, const void* no_shift,
            const void* no_addend, Pair* __restrict__ result, void* no_moments, const float2* __restrict__ weights,
            float, float slope, float, const Sizes n) {
  await_previous_kernel();
  const unsigned index = blockIdx.x * THREADS + threadIdx.x, pair = index % PAIRS, tile = index / PAIRS;
  const unsigned band = tile / n.strips, plane = band / n.bands;
  if (plane >= n.planes) return;
  const int left = (tile - band * n.strips) * STRIP, top = (band - plane * n.bands) * ROWS;
  const long long slice = (long long)blockIdx.z * n.planes + plane;
  source += ((slice * n.source_y + top - PADDING_Y) * n.source_x + left - PADDING_X) * PAIRS + pair;
  result += ((slice * n.result_y + top) * n.result_x + left) * PAIRS + pair;
  weights += pair;

  float2 sums[ROWS][STRIP];
#pragma unroll
  for (int i = 0; i < ROWS * STRIP; i++) sums[i / STRIP][i % STRIP] = weights[0];
#pragma unroll
  for (int row = 0; row < ROWS + KERNEL_Y - 1; row++, source += n.source_x * PAIRS) {
    const unsigned width = (unsigned)(top + row - PADDING_Y) < (unsigned)n.source_y ? n.source_x : 0;
    float2 values[SPAN];
#pragma unroll
    for (int x = 0; x < SPAN; x++) values[x] = unpack((unsigned)(left + x - PADDING_X) < width ? source[x * PAIRS] : 0);
#pragma unroll
    for (int y = 0; y < ROWS; y++) {
      if (row < y || row - y >= KERNEL_Y) continue;
#pragma unroll
      for (int tap = 0; tap < KERNEL_X; tap++) {
        const float2 weight = weights[(1 + (row - y) * KERNEL_X + tap) * PAIRS];
#pragma unroll
        for (int x = 0; x < STRIP; x++)
          sums[y][x].x += values[x + tap].x * weight.x, sums[y][x].y += values[x + tap].y * weight.y;
      }
    }
  }
#pragma unroll
  for (int y = 0; y < ROWS; y++, result += n.result_x * PAIRS)
#pragma unroll
    for (int x = 0; x < STRIP; x++)
      if (top + y < n.result_y && left + x < n.result_x)
        result[x * PAIRS] = pack(AFTER(sums[y][x].x, slope), AFTER(sums[y][x].y, slope));
}
