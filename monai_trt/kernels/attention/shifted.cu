// Attention on Hopper for many keys and heads of 32 channels in fp16, with a fixed shift as in source.py's `attend`.
//
// One warpgroup fetches keys and values, and turns the values into bf16. Each of the other four has 64 queries.
// The exponentials set the pace, so the tensor cores sum the weights, as their product with a further chunk of values
// that are ones. Small scores need no shift, and some of their exponentials are computed without the unit for those.

constexpr int KEYS = 128, STEP = 64, CHUNKS = 4, STAGES = 4, GROUPS = 4, THREADS = 128 * (GROUPS + 1);
constexpr int PITCH = KEYS + 2;                   // with which eight neighbouring threads store into different banks
constexpr int BUFFER = (2 * CHUNKS + 1) * PITCH;  // as [chunk][key][8]: the keys, the values and the ones
constexpr float LARGEST_SUM = 0x1p100f;           // leaves room to multiply by the values
constexpr float SMALL = 40;                       // a score in base 2, from which the weights have room both ways

// A buffer's values are one STEP behind its keys, since each step takes the last one's weights and the next scores.
__device__ inline void fetch_keys(const uint4* key, const uint4* value, int buffers, uint4* shared, Ring<STAGES>& ring,
                                  const Sizes& n) {
  const int own = threadIdx.x % 128, chunk = own % CHUNKS;
#pragma unroll 1
  for (int first = 0; first < buffers * KEYS; first += KEYS, ring.advance()) {
    uint4 keys[4], values[4];
    for (int i = 0; i < 4; i++) {
      const int token = first + 32 * i + own / CHUNKS;
      keys[i] = __ldg(key + (min(token, n.keys - 1) * n.key_token + chunk));  // the last stands in for those after it
      values[i] = unsigned(token - STEP) < n.keys ? __ldg(value + ((token - STEP) * n.value_token + chunk)) : uint4{};
    }
    ring.await_free();
    uint4* buffer = shared + ring.at * BUFFER;
    for (int i = 0; i < 4; i++) {
      for (Pair& pair : (Pair(&)[4])values[i])
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(unpack(pair).x), "f"(unpack(pair).y));
      buffer[chunk * PITCH + 32 * i + own / CHUNKS] = keys[i];
      buffer[(CHUNKS + chunk) * PITCH + 32 * i + own / CHUNKS] = values[i];
    }
    const Pair ones = unsigned(first + own - STEP) < n.keys ? 0x3F803F80 : 0;
    buffer[2 * CHUNKS * PITCH + own] = {ones, ones, ones, ones};
    publish();
    ring.arrive(ring.full());
  }
}

// Of the block, or of those that wait at another barrier.
__device__ inline bool in_any_thread(bool holds, int barrier = 1, int threads = THREADS) {
  int result;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; barrier.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p;}"
               : "=r"(result)
               : "r"(int(holds)), "r"(barrier), "r"(threads)
               : "memory");
  return __shfl_sync(~0u, result, 0);  // which tells the compiler that the warp agrees
}

// Two powers of 2 in bf16, within 0.3% as a root mean square. Too large a power and NaN give NaN.
// A denormal sum has the bits of a bf16 that is right at whole powers, and a parabola corrects it between them.
__device__ inline Pair powers(float low, float high) {
  auto bits = [](float x) { return __float_as_int(fmaf(x, 0x1p-142f, 127 * 0x1p-142f)); };
  auto fma = [](Pair a, Pair b, Pair c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  };
  Pair linear;
  asm("cvt.pack.sat.s16.s32 %0, %2, %1;" : "=r"(linear) : "r"(bits(low)), "r"(bits(high)));
  const Pair mantissa = linear & 0x007F007F | 0x3F803F80;
  return fma(linear, fma(fma(mantissa, 0x3E6B3E6B, 0xBF2EBF2E), mantissa, 0x3EE43EE4), linear);
}

__device__ inline void widen(float& largest, float x) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(x)); }

// The queries of a warpgroup. A thread has two rows of each array, whose pairs take turns.
struct Rows {
  unsigned shared;
  Pair queries[8], weights[STEP / 4];
  float scores[STEP / 2], mixed[4 * (CHUNKS + 1)], largest[2];

  __device__ float total(int row) { return mixed[4 * CHUNKS + 2 * row]; }

  __device__ void score(unsigned keys) {
    for (int i = 0; i < 2; i++) SCORE(scores, queries + 4 * i, matrix(keys + 2 * i * PITCH, PITCH, 8), i);
  }

  __device__ void score_at_once(unsigned keys) {
    begin_products();
    score(keys);
    commit_products();
    await_products<0>();
    pin(scores);
  }

  // Without a shift, the queries have the scale.
  template <bool SHIFTS>
  __device__ void weigh(float scale) {
#pragma unroll
    for (int i = 0; i < STEP / 4; i++) {
      float x[2];
      for (int j = 0; j < 2; j++)
        x[j] = SHIFTS ? scores[2 * i + j] * scale - largest[i % 2] * scale : scores[2 * i + j];
      if (!SHIFTS && 5 * i % 16 < 5)
        weights[i] = powers(x[0], x[1]);
      else
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(weights[i]) : "f"(exponential(x[0])), "f"(exponential(x[1])));
      asm volatile("" : "+r"(weights[i]));
    }
  }

  __device__ void find_largest(int buffers, Ring<STAGES>& ring) {
    largest[0] = largest[1] = -3e38f;
#pragma unroll 1
    for (int left = buffers; left; left--) {
      ring.await_full();
#pragma unroll 1
      for (int first = 0; first < KEYS; first += STEP) {
        score_at_once(shared + ring.at * BUFFER + first);
        for (int i = 0; i < STEP / 2; i++) widen(largest[i / 2 % 2], scores[i]);
      }
      ring.advance();
      if (threadIdx.x % 32 == 0) ring.free_previous();
    }
    for (float& own : largest)
      for (int step = 1; step < 4; step *= 2) widen(own, __shfl_xor_sync(~0u, own, step));
  }

  template <bool SHIFTS>
  __device__ void attend(float scale, int buffers, Ring<STAGES>& ring) {
    ring.await_full();
    score_at_once(shared + ring.at * BUFFER);  // any will do, since the first values are zeros
    __builtin_assume(buffers > 0);
#pragma unroll 1
    for (int index = 0; index < buffers; index++, ring.advance()) {
      ring.await_full();
#pragma unroll
      for (int first = 0; first < KEYS; first += STEP) {
        const unsigned keys = shared + ring.at * BUFFER + first, values = keys + CHUNKS * PITCH;
        await_products<0>();
        pin(scores);
        weigh<SHIFTS>(scale);
        if (!first && index && threadIdx.x % 32 == 0) ring.free_previous();
        begin_products();
        score(keys);
        for (int i = 0; i < STEP / 16; i++)
          MIX(mixed, weights + 4 * i, matrix(values + 16 * i, 8, PITCH), index || first || i);
        commit_products();
      }
    }
    await_products<0>();
    pin(mixed), pin(scores);
    if (threadIdx.x % 32 == 0) ring.free_previous();
  }
};

// The strides are in units of 16 bytes. `scale` is for base 2.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    shifted(const uint4* query, const uint4* key, const uint4* value, uint4* result, const void* no_weights,
            float scale, const __grid_constant__ Sizes n) {
  extern __shared__ __align__(128) uint4 shared[];  // the buffers, and their barriers
  const unsigned shared_at = __cvta_generic_to_shared(shared) / 16, pair = blockIdx.z * gridDim.y + blockIdx.y;
  const long long sample = pair / n.heads;
  const int head = pair % n.heads, buffers = (n.keys + STEP + KEYS - 1) / KEYS;
  Ring<STAGES> ring = {16 * (shared_at + STAGES * BUFFER)};
  if (threadIdx.x == 0) ring.start(128, 4 * GROUPS);
  __syncthreads();
  await_previous_kernel();

  if (__shfl_sync(~0u, threadIdx.x / 128, 0) == GROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    key += sample * n.key_sample + (head * n.key_head + n.key_first);
    value += sample * n.value_sample + (head * n.value_head + n.value_first);
#pragma unroll 1
    for (int round = 0; round < 4 && (round != 2 || in_any_thread(false)); round++)  // two for each pass below
      fetch_keys(key, value, round ? buffers : 1, shared, ring, n);
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 104;");

  auto token = [](int row) {
    return int(blockIdx.x * GROUPS * 64 + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + 8 * row;
  };
  Rows rows;
  rows.shared = shared_at;
  query += sample * n.query_sample + (head * n.query_head + n.query_first);
#pragma unroll
  for (int pass = 0; pass < 2; pass++) {
    for (int i = 0; i < 8; i++)
      rows.queries[i] =
          ((const Pair*)&query[min(token(i % 2), n.queries - 1) * n.query_token + i / 2])[threadIdx.x % 4];
    rows.find_largest(pass ? buffers : 1, ring);
    const bool is_small = fabsf(rows.largest[0] * scale) < SMALL && fabsf(rows.largest[1] * scale) < SMALL;
    if (pass || in_any_thread(scale > 1 || !is_small, 2 + threadIdx.x / 128, 128)) {
      rows.attend<true>(scale, buffers, ring);
    } else {
      for (Pair& pair : rows.queries) pair = pack(unpack(pair).x * scale, unpack(pair).y * scale);
      rows.attend<false>(scale, buffers, ring);
    }
    if (pass || !in_any_thread(!(rows.total(0) <= LARGEST_SUM && rows.total(1) <= LARGEST_SUM))) break;
  }

  result += sample * n.result_sample + head * n.result_head;
  for (int i = 0; i < 8; i++)
    if (const float share = 1 / rows.total(i % 2); token(i % 2) < n.queries)
      ((Pair*)&result[token(i % 2) * n.result_token + i / 2])[threadIdx.x % 4] =
          pack(rows.mixed[2 * i] * share, rows.mixed[2 * i + 1] * share);
}
