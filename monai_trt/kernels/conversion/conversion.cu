// Copies an image from the type SOURCE to RESULT, each a float or a Half. With GATHERS its channels move from first to
// last, and with SCATTERS back. A thread takes 8 values, or 8 voxels of 8 channels if those move.

__device__ inline void read8(float (&x)[8], const float* from) {
  *(float4*)x = __ldg((const float4*)from), *(float4*)(x + 4) = __ldg((const float4*)from + 1);
}
__device__ inline void read8(float (&x)[8], const Half* from) {
  const uint4 pairs = __ldg((const uint4*)from);
  for (int i = 0; i < 4; i++) ((float2*)x)[i] = unpack(((const Pair*)&pairs)[i]);
}
__device__ inline void write8(const float (&x)[8], float* to) {
  *(float4*)to = {x[0], x[1], x[2], x[3]}, *((float4*)to + 1) = {x[4], x[5], x[6], x[7]};
}
__device__ inline void write8(const float (&x)[8], Half* to) {
  *(uint4*)to = {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
}
__device__ inline float read1(const float* from) { return *from; }
__device__ inline float read1(const Half* from) { return unpack(*from).x; }
__device__ inline void write1(float x, float* to) { *to = x; }
__device__ inline void write1(float x, Half* to) { *to = pack(x, 0); }

// Up to 8 values, at once if they are whole and aligned.
__device__ inline void read(float (&x)[8], const SOURCE* from, long long count, bool is_aligned) {
  if (count >= 8 && is_aligned) return read8(x, from);
#pragma unroll
  for (int i = 0; i < 8; i++) x[i] = i < count ? read1(from + i) : 0;
}
__device__ inline void write(const float (&x)[8], RESULT* to, long long count, bool is_aligned) {
  if (count >= 8 && is_aligned) return write8(x, to);
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (i < count) write1(x[i], to + i);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    conversion(const SOURCE* __restrict__ source, RESULT* __restrict__ result, const void* no_weights, const Sizes n) {
  await_previous_kernel();
  const long long voxels = n.voxels, index = (long long)blockIdx.x * THREADS + threadIdx.x;
  __align__(16) float x[8][8], y[8];
  if (!GATHERS && !SCATTERS) {  // the samples are one row, so that every thread's values are aligned
    const long long first = 8 * (index + (long long)blockIdx.z * gridDim.x * THREADS);
    const long long left = voxels * n.channels * gridDim.z - first;
    if (left > 0) read(y, source + first, left, true), write(y, result + first, left, true);
    return;
  }
  const long long channel = index % CHUNKS * 8, voxel = index / CHUNKS * 8, left = voxels - voxel;
  if (left <= 0) return;
  const long long sample = blockIdx.z * voxels * 8 * CHUNKS;
  auto in_channel = [&](int i) { return sample + (channel + i) * voxels + voxel; };
  auto in_voxel = [&](int i) { return sample + (voxel + i) * 8 * CHUNKS + channel; };
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (GATHERS) read(x[i], source + in_channel(i), left, voxels % 8 == 0);
    else read(x[i], source + in_voxel(i), i < left ? 8 : 0, true);
#pragma unroll
  for (int i = 0; i < 8; i++) {
#pragma unroll
    for (int j = 0; j < 8; j++) y[j] = x[j][i];
    if (SCATTERS) write(y, result + in_channel(i), left, voxels % 8 == 0);
    else if (i < left) write8(y, result + in_voxel(i));
  }
}
