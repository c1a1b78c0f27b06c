// Attention on Hopper for many keys and heads of 32 channels in fp16, with a fixed shift as in source.py's `attend`.
//
// One warpgroup fetches keys and values, and turns the values into bf16. Each of the other four has 64 queries.
// The exponentials set the pace, so one in eight is computed without their unit, and the tensor cores sum the weights,
// as their product with a further chunk of values that are ones.

constexpr int KEYS = 128, STEP = 64, CHUNKS = 4, STAGES = 4, GROUPS = 4, THREADS = 128 * (GROUPS + 1);
constexpr int PITCH = KEYS + 2;                   // with which eight neighbouring threads store into different banks
constexpr int BUFFER = (2 * CHUNKS + 1) * PITCH;  // as [chunk][key][8]: the keys, the values and the ones
constexpr float LARGEST_SUM = 0x1p100f;           // leaves room to multiply by the values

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

__device__ inline bool in_any_thread(bool holds) {
  int result;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; barrier.red.or.pred p, 1, %2, p; selp.b32 %0, 1, 0, p;}"
               : "=r"(result)
               : "r"(int(holds)), "n"(THREADS)
               : "memory");
  return __shfl_sync(~0u, result, 0);  // which tells the compiler that the warp agrees
}

// 2 ** (TOP - RANGE * depth) to within 1e-4, for a depth that is clamped to 0 and 1. NaN gives a huge power.
constexpr float TOP = 126, RANGE = 251, ROUNDER = 0x1.8p23f;  // a sum with it has a rounded number in its lowest bits
__device__ inline float polynomial(float depth) {
  depth = __saturatef(depth);
  const float rounded = TOP + ROUNDER - RANGE * depth, rest = TOP + ROUNDER - rounded - RANGE * depth;
  const float power = ((0.05517162f * rest + 0.24261113f) * rest + 0.69326099f) * rest + 0.99992807f;
  return __int_as_float(__float_as_int(power) + (__float_as_int(rounded) << 23));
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

  __device__ void weigh(float scale) {
#pragma unroll
    for (int i = 0; i < STEP / 4; i++) {
      const float shift = largest[i % 2] * scale;
      float x[2];
      for (int j = 0; j < 2; j++)
        x[j] = i % 8 ? exponential(scores[2 * i + j] * scale - shift)
                     : polynomial(scores[2 * i + j] * (scale / -RANGE) + (shift + TOP) * (1 / RANGE));
      asm volatile("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(weights[i]) : "f"(x[0]), "f"(x[1]));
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
    for (float& own : largest) {
      for (int step = 1; step < 4; step *= 2) widen(own, __shfl_xor_sync(~0u, own, step));
      own += 0 * own;  // an infinite score gives NaN, which the polynomial would hide
    }
  }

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
        weigh(scale);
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

  auto token = [](int row) { return int(blockIdx.x * GROUPS * 64 + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + 8 * row; };
  Rows rows;
  rows.shared = shared_at;
  query += sample * n.query_sample + (head * n.query_head + n.query_first);
  for (int i = 0; i < 8; i++)
    rows.queries[i] = ((const Pair*)&query[min(token(i % 2), n.queries - 1) * n.query_token + i / 2])[threadIdx.x % 4];

#pragma unroll 1
  for (int pass = 0; pass < 2; pass++) {
    rows.find_largest(pass ? buffers : 1, ring);
    rows.attend(scale, buffers, ring);
    if (pass || !in_any_thread(!(rows.total(0) <= LARGEST_SUM && rows.total(1) <= LARGEST_SUM))) break;
  }

  result += sample * n.result_sample + head * n.result_head;
  for (int i = 0; i < 8; i++)
    if (const float share = 1 / rows.total(i % 2); token(i % 2) < n.queries)
      ((Pair*)&result[token(i % 2) * n.result_token + i / 2])[threadIdx.x % 4] =
          pack(rows.mixed[2 * i] * share, rows.mixed[2 * i + 1] * share);
}
