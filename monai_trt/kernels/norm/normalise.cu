// result = activate(source * scale + shift + addend), where the addend may have a scale and a shift of its own,
// or with ADDS_LAST, activate(source * scale + shift) + addend.
// The threads are laid out as in moments.cu. The chunks from FIRST_CHUNKS on are those of a second image.
// GIVES_JOINED also stores the two as one, unchanged.

constexpr int IN_FLIGHT = ADDS ? 2 : 4;

extern "C" __global__ void normalise(const uint4* __restrict__ source, const uint4* __restrict__ second,
                                     const float* __restrict__ scale, const float* __restrict__ shift,
                                     const uint4* __restrict__ addend, const float* __restrict__ addend_scale,
                                     const float* __restrict__ addend_shift, uint4* __restrict__ result,
#if GIVES_JOINED
                                     uint4* __restrict__ joined,
#endif
                                     const void* no_weights, float slope, const Sizes n) {
  await_previous_kernel();
  const int chunk = threadIdx.x % CHUNKS, lane = threadIdx.x / CHUNKS;
  const bool is_second = FIRST_CHUNKS < CHUNKS && chunk >= FIRST_CHUNKS;
  const int chunks = is_second ? CHUNKS - FIRST_CHUNKS : FIRST_CHUNKS;
  const uint4* from = (is_second ? second - FIRST_CHUNKS : source) + (long long)blockIdx.z * n.rows * chunks + chunk;
  float factor[8], addend_factor[8], offset[8];
  for (int i = 0; i < 8; i++) {
    const int channel = 8 * (blockIdx.z * CHUNKS + chunk) + i, own = blockIdx.z * n.scale_step + 8 * chunk + i;
    factor[i] = scale[own];
    addend_factor[i] = SCALES_ADDEND ? addend_scale[channel] : 1;
    offset[i] = shift[own] + (SCALES_ADDEND ? addend_shift[channel] : -0.0f);
  }
  auto one = [&](float value, float other, int i) {
    const float early = ADDS && !ADDS_LAST ? other * addend_factor[i] : -0.0f;
    return ACTIVATION(value * factor[i] + offset[i] + early, slope) + (ADDS_LAST ? other : -0.0f);
  };

  const unsigned step = gridDim.x * LANES;
  auto place = [&](unsigned row) { return ((long long)blockIdx.z * n.rows + row) * CHUNKS + chunk; };
  for (unsigned first = blockIdx.x * LANES + lane; first < n.rows; first += IN_FLIGHT * step) {
    uint4 values[IN_FLIGHT] = {}, others[IN_FLIGHT] = {};
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; j++)
      if (const unsigned row = first + j * step; row < n.rows)
        values[j] = __ldg(from + (long long)row * chunks), others[j] = ADDS ? addend[place(row)] : uint4{};
#pragma unroll
    for (int j = 0; j < IN_FLIGHT; j++) {
#if GIVES_JOINED
      if (first + j * step < n.rows) joined[place(first + j * step)] = values[j];
#endif
      for (int i = 0; i < 8; i += 2) {
        Pair& pair = ((Pair*)&values[j])[i / 2];
        const float2 x = unpack(pair), y = unpack(((Pair*)&others[j])[i / 2]);
        pair = pack(one(x.x, y.x, i), one(x.y, y.y, i + 1));
      }
      if (first + j * step < n.rows) result[place(first + j * step)] = values[j];
    }
  }
}
