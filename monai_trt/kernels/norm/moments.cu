// Each channel's moments over a share of a sample, which is n.rows rows of CHUNKS times 8 values.
// A block has CHUNKS * LANES threads, so that each thread keeps to its own 8 channels.

extern "C" __global__ void moments(const uint4* __restrict__ source, float4* __restrict__ result,
                                   const void* no_weights, const Sizes n) {
  await_previous_kernel();
  __shared__ float4 partial[LANES][4 * CHUNKS];
  const int chunk = threadIdx.x % CHUNKS, lane = threadIdx.x / CHUNKS;
  source += (long long)blockIdx.z * n.rows * CHUNKS + chunk;

  float4 sums[4] = {};
  const unsigned step = gridDim.x * LANES;
  for (unsigned first = blockIdx.x * LANES + lane; first < n.rows; first += 4 * step) {
    uint4 loaded[4];  // which are in flight together
#pragma unroll
    for (int i = 0; i < 4; i++)
      loaded[i] = first + i * step < n.rows ? source[(long long)(first + i * step) * CHUNKS] : uint4{};
    for (uint4 pairs : loaded) {
      add_to_moments(sums[0], pairs.x), add_to_moments(sums[1], pairs.y);
      add_to_moments(sums[2], pairs.z), add_to_moments(sums[3], pairs.w);
    }
  }
  for (int i = 0; i < 4; i++) partial[lane][4 * chunk + i] = sums[i];
  __syncthreads();

  for (int i = threadIdx.x; i < 16 * CHUNKS; i += CHUNKS * LANES) {
    float total = 0;
    for (int other = 0; other < LANES; other++) total += ((float*)partial[other])[i];
    ((float*)result)[((long long)blockIdx.z * gridDim.x + blockIdx.x) * 16 * CHUNKS + i] = total;
  }
}
