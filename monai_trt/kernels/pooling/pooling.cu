// The maximum, or with AVERAGES the mean, of each window. A thread takes 8 channels of one voxel of the result.

extern "C" __global__ void __launch_bounds__(THREADS)
    pooling(const uint4* __restrict__ source, uint4* __restrict__ result, const void* no_weights, const Sizes n) {
  await_previous_kernel();
  const long long index = (long long)blockIdx.x * THREADS + threadIdx.x, count = (long long)n.result_voxels * CHUNKS;
  if (index >= count) return;
  const int voxel = index / CHUNKS, row = DIVIDED(voxel, n.result_x), plane = DIVIDED(row, n.result_y);
  source += (long long)blockIdx.z * n.source_voxels * CHUNKS + index % CHUNKS;
  float2 totals[4];
  for (float2& total : totals) total.x = total.y = AVERAGES ? 0 : -__int_as_float(0x7f800000);
  int inside = 0;
  auto add = [](float& total, float value) {  // unlike fmax, this keeps a NaN
    if (AVERAGES) total += value;
    else asm("max.NaN.f32 %0, %0, %1;" : "+f"(total) : "f"(value));
  };
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    const unsigned z = plane * STRIDE_Z - PADDING_Z + tap / (KERNEL_Y * KERNEL_X);
    const unsigned y = (row - plane * n.result_y) * STRIDE_Y - PADDING_Y + tap / KERNEL_X % KERNEL_Y;
    const unsigned x = (voxel - row * n.result_x) * STRIDE_X - PADDING_X + tap % KERNEL_X;
    const bool exists = z < n.source_z && y < n.source_y && x < n.source_x;
    const Pair neutral = AVERAGES ? 0 : pack(-__int_as_float(0x7f800000), -__int_as_float(0x7f800000));
    const uint4 pairs = exists ? __ldg(source + (long long)((z * n.source_y + y) * n.source_x + x) * CHUNKS)
                               : uint4{neutral, neutral, neutral, neutral};
    inside += exists;
    for (int i = 0; i < 4; i++) {
      const float2 values = unpack(((const Pair*)&pairs)[i]);
      add(totals[i].x, values.x), add(totals[i].y, values.y);
    }
  }
  const float share = AVERAGES ? 1.0f / (COUNTS_PADDING ? TAPS : inside) : 1;
  uint4 pairs;
  for (int i = 0; i < 4; i++) ((Pair*)&pairs)[i] = pack(totals[i].x * share, totals[i].y * share);
  result[blockIdx.z * count + index] = pairs;
}
