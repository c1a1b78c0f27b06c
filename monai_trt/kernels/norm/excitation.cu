// From partial moments to the scale of a squeeze-and-excitation, with a shift of zero. A block does one sample.
// `weights` has both matrices as [HIDDEN][CHANNELS], and then both biases in fp32.

constexpr int LANES = CHANNELS < THREADS ? THREADS / CHANNELS : 1;  // threads that share a channel's moments

extern "C" __global__ void __launch_bounds__(THREADS)
    excitation(const float2* __restrict__ moments, const void* image, float2* __restrict__ scale,
               float2* __restrict__ shift, const Pair* __restrict__ weights, float slope, float alpha, float beta,
               const Sizes n) {
  await_previous_kernel();
  __shared__ float partial[LANES * CHANNELS], means[CHANNELS], hidden[HIDDEN];
  constexpr int PAIRS = CHANNELS / 2;
  const Pair* second = weights + HIDDEN * PAIRS;
  const float* biases = (const float*)(second + HIDDEN * PAIRS);

  moments += (long long)blockIdx.z * n.partials * CHANNELS;
  for (int i = threadIdx.x; i < LANES * CHANNELS; i += THREADS) {
    float sum = 0;
#pragma unroll 8
    for (int row = i / CHANNELS; row < n.partials; row += LANES) sum += moments[(long long)row * CHANNELS + i % CHANNELS].x;
    partial[i] = sum;
  }
  __syncthreads();
  for (int channel = threadIdx.x; channel < CHANNELS; channel += THREADS) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += partial[lane * CHANNELS + channel];
    means[channel] = sum / n.voxels;
  }
  __syncthreads();

  for (int unit = threadIdx.x / 32; unit < HIDDEN; unit += THREADS / 32) {
    float sum = 0;
#pragma unroll 8
    for (int pair = threadIdx.x % 32; pair < PAIRS; pair += 32) {
      const float2 weight = unpack(weights[unit * PAIRS + pair]);
      sum += weight.x * means[2 * pair] + weight.y * means[2 * pair + 1];
    }
    for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) hidden[unit] = ACTIVATION(sum + biases[unit], slope);
  }
  __syncthreads();

  auto gate = [&](float x) { return IS_HARD ? clip(alpha * x + beta, 1) : 1 / (1 + __expf(-x)); };
  for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
    float2 sums = {biases[HIDDEN + 2 * pair], biases[HIDDEN + 2 * pair + 1]};
#pragma unroll 8
    for (int unit = 0; unit < HIDDEN; unit++) {
      const float2 weight = unpack(second[unit * PAIRS + pair]);
      sums.x += weight.x * hidden[unit], sums.y += weight.y * hidden[unit];
    }
    scale[blockIdx.z * PAIRS + pair] = {gate(sums.x), gate(sums.y)};
    shift[blockIdx.z * PAIRS + pair] = {-0.0f, -0.0f};
  }
}
