// From PARTS partial moments to the scale and shift that normalise each channel. A block does one group of a sample.

extern "C" __global__ void affine(const float2* __restrict__ moments, float* __restrict__ scale,
                                  float* __restrict__ shift, const float* __restrict__ weights) {
  __shared__ double2 partial[THREADS];
  const int first = blockIdx.x * MEMBERS;
  moments += (long long)blockIdx.z * PARTS * CHANNELS + first;

  double2 sums = {};
#pragma unroll 4
  for (int i = threadIdx.x; i < PARTS * MEMBERS; i += THREADS) {
    const float2 part = moments[(long long)(i / MEMBERS) * CHANNELS + i % MEMBERS];
    sums.x += part.x, sums.y += part.y;
  }
  partial[threadIdx.x] = sums;
  __syncthreads();
  for (int half = THREADS / 2; half; half /= 2) {
    if (threadIdx.x < half) {
      partial[threadIdx.x].x += partial[threadIdx.x + half].x;
      partial[threadIdx.x].y += partial[threadIdx.x + half].y;
    }
    __syncthreads();
  }

  const double mean = partial[0].x / COUNT, variance = partial[0].y / COUNT - mean * mean;
  const double inverse = rsqrt((variance < 0 ? 0 : variance) + EPSILON);  // unlike fmax, this keeps a NaN
  for (int channel = first + threadIdx.x; channel < first + MEMBERS; channel += THREADS) {
    const float factor = weights[channel] * inverse;
    scale[blockIdx.z * CHANNELS + channel] = factor;
    shift[blockIdx.z * CHANNELS + channel] = weights[CHANNELS + channel] - mean * factor;
  }
}
