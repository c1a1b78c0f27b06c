// From partial moments to the scale and shift that normalise each channel. A block does one group of a sample.
// The moments of the channels from FIRST_CHANNELS on are those of a second image.
// With GIVES_MEANS, its results are the mean and the mean square.

constexpr int IN_FLIGHT = 8;

__device__ inline double2 over_warp(double2 sums) {
  for (int step = 1; step < 32; step *= 2)
    sums.x += __shfl_xor_sync(~0u, sums.x, step), sums.y += __shfl_xor_sync(~0u, sums.y, step);
  return sums;
}

template <int WIDTH>
__device__ inline void add_group(double2& sums, const float2* moments, int partials, int first) {
  if (first + MEMBERS <= 0 || first >= WIDTH) return;
  moments += (long long)blockIdx.z * partials * WIDTH;
  for (unsigned start = threadIdx.x; start < partials * MEMBERS; start += IN_FLIGHT * blockDim.x) {
    float2 parts[IN_FLIGHT];
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; j++) {
      const unsigned i = start + j * blockDim.x, channel = first + i % MEMBERS;
      const bool exists = i < partials * MEMBERS && channel < WIDTH;
      parts[j] = exists ? moments[(long long)(i / MEMBERS) * WIDTH + channel] : float2{};
    }
    for (float2 part : parts) sums.x += part.x, sums.y += part.y;
  }
}

extern "C" __global__ void __launch_bounds__(1024)
    affine(const float2* __restrict__ moments, const float2* __restrict__ second, const void* image,
           float* __restrict__ scale, float* __restrict__ shift, const float* __restrict__ weights, float epsilon,
           const Sizes n) {
  __shared__ double2 partial[32];
  const int first = blockIdx.x * MEMBERS;
  const double share = 1 / ((double)n.voxels * MEMBERS);
  for (int row = 0; !GIVES_MEANS && row < 2 && threadIdx.x < MEMBERS; row++)
    prefetch(weights + row * CHANNELS + first + threadIdx.x);
  await_previous_kernel();
  double2 sums = {};
  add_group<FIRST_CHANNELS>(sums, moments, n.first_partials, first);
  add_group<CHANNELS - FIRST_CHANNELS>(sums, second, n.second_partials, first - FIRST_CHANNELS);
  sums = over_warp(sums);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sums;
  __syncthreads();
  if (threadIdx.x >= 32) return;  // all warps together would queue for the units of fp64
  sums = over_warp(threadIdx.x < blockDim.x / 32 ? partial[threadIdx.x] : double2{});
  const double mean = sums.x * share, variance = sums.y * share - mean * mean;
  const double inverse = rsqrt((variance < 0 ? 0 : variance) + epsilon);  // unlike fmax, this keeps a NaN
  for (int channel = first + threadIdx.x; channel < first + MEMBERS; channel += 32) {
    const float factor = GIVES_MEANS ? mean : weights[channel] * inverse;
    scale[blockIdx.z * CHANNELS + channel] = factor;
    shift[blockIdx.z * CHANNELS + channel] = GIVES_MEANS ? sums.y * share : weights[CHANNELS + channel] - mean * factor;
  }
}
