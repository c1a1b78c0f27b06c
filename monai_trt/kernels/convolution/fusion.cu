// What a convolution does before and after its sums, as in fusion.py.

// SiLU starts by halving, which costs nothing in the scale and the shift.
__device__ inline float normalised(float x, float scale, float shift, float slope) {
  const float half = x * (scale / 2) + shift / 2;
  return &BEFORE == &silu ? half * tanh_of(half) + half : BEFORE(x * scale + shift, slope);
}

__device__ inline void normalise(uint4& values, const float (&scale)[8], const float (&shift)[8], float slope) {
  for (int i = 0; i < 8; i += 2) {
    Pair& pair = ((Pair*)&values)[i / 2];
    const float2 x = unpack(pair);
    pair = pack(normalised(x.x, scale[i], shift[i], slope), normalised(x.y, scale[i + 1], shift[i + 1], slope));
  }
}

__device__ inline Pair finished(const float* sums, float2 bias, Pair addend, float after_slope, float last_slope) {
  float2 x = {AFTER(sums[0] + bias.x, after_slope), AFTER(sums[1] + bias.y, after_slope)};
  if (ADDS) x = {LAST(x.x + unpack(addend).x, last_slope), LAST(x.y + unpack(addend).y, last_slope)};
  return pack(x.x, x.y);
}
