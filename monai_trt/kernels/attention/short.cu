// Attention on Hopper for few keys, as a vision transformer has: KEYS, or up to 15 fewer. A head has WIDTH channels.
//
// A block is one warpgroup, which holds all keys and values of a head, and takes 64 queries at a time. A query's scores
// all fit in registers, so nothing is rescaled. A multiprocessor's other blocks work while this one waits.

constexpr int CHUNKS = WIDTH / 8, ROWS = 64, LINE = 8;  // a token has a line of 8 chunks, whatever its width

// The place of a token's chunk, in the swizzled order in which the tensor cores read fastest.
__device__ inline unsigned place_of(unsigned token, unsigned chunk) { return LINE * token + (chunk ^ token % 8); }

// Starts to copy this thread's part of COUNT tokens. Those beyond the first `left` are zeros, which are at most 16.
template <int COUNT, int THREADS>
__device__ inline void fetch_tokens(unsigned to, const uint4* from, int step, int left) {
  const unsigned chunk = threadIdx.x % LINE, own = threadIdx.x % THREADS / LINE;
#pragma unroll
  for (int first = 0; first < COUNT; first += THREADS / LINE) {
    const bool exists = first + 16 < COUNT || first + int(own) < left;
    if (chunk < CHUNKS)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(16 * (to + place_of(first + own, chunk))),
                   "l"(from + (exists ? (first + own) * step + chunk : 0)), "r"(exists ? 16 : 0)
                   : "memory");
  }
}

// Turns a thread's scores, which lie in two rows, into weights of at most one. It gives each row's total.
__device__ inline void weigh(float (&scores)[KEYS / 2], Pair (&weights)[KEYS / 4], float (&totals)[2], float scale,
                             int keys) {
  float largest[] = {-3e38f, -3e38f};
#pragma unroll
  for (int i = 0; i < KEYS / 2; i++) {
    if (i >= KEYS / 2 - 8 && i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2 >= keys) scores[i] = __int_as_float(0xFF800000);
    largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], scores[i]);
  }
  for (float& own : largest)
    for (int step = 1; step < 4; step *= 2) own = fmaxf(own, __shfl_xor_sync(~0u, own, step));
  totals[0] = totals[1] = 0;
#pragma unroll
  for (int i = 0; i < KEYS / 4; i++) {
    float x[2];
    for (int j = 0; j < 2; j++) x[j] = exponential(scores[2 * i + j] * scale - largest[i % 2] * scale);
    totals[i % 2] += x[0] + x[1], weights[i] = pack(x[0], x[1]);
  }
  for (float& total : totals)
    for (int step = 1; step < 4; step *= 2) total += __shfl_xor_sync(~0u, total, step);
}

// The strides are in units of 16 bytes. `scale` is for base 2.
extern "C" __global__ void __launch_bounds__(128, BLOCKS)
    short_attention(const uint4* query, const uint4* key, const uint4* value, uint4* result, const void* no_weights,
                    float scale, const __grid_constant__ Sizes n) {
  extern __shared__ __align__(1024) uint4 shared[];  // two tiles of queries, the keys and the values
  const unsigned queries = __cvta_generic_to_shared(shared) / 16, keys = queries + 2 * ROWS * LINE;
  const unsigned values = keys + KEYS * LINE;
  // The last samples go first, since the kernel before has left them in the cache.
  const unsigned pair = (gridDim.z - 1 - blockIdx.z) * gridDim.y + blockIdx.y;
  const long long sample = pair / n.heads;
  const int head = pair % n.heads, lane = threadIdx.x % 32, own = threadIdx.x / 32 * 16;  // a warp's first row
  query += sample * n.query_sample + (head * n.query_head + n.query_first);
  key += sample * n.key_sample + (head * n.key_head + n.key_first);
  value += sample * n.value_sample + (head * n.value_head + n.value_first);
  result += sample * n.result_sample + head * n.result_head;
  auto fetch_queries = [&](int first, int tile) {
    if (first + own < n.queries)
      fetch_tokens<16, 32>(queries + tile + own * LINE, query + (first + own) * n.query_token, n.query_token,
                           n.queries - first - own);
  };
  await_previous_kernel();
  fetch_queries(blockIdx.x * ROWS, 0);
  fetch_tokens<KEYS, 128>(keys, key, n.key_token, n.keys);
  fetch_tokens<KEYS, 128>(values, value, n.value_token, n.keys);

#pragma unroll 1
  for (int first = blockIdx.x * ROWS, tile = 0; first < n.queries; first += gridDim.x * ROWS) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    publish();
    __syncthreads();
    const int next = ROWS * LINE - tile;
    fetch_queries(first + gridDim.x * ROWS, next);
    __syncwarp();

    float scores[KEYS / 2] = {}, mixed[WIDTH / 2] = {}, totals[2];
    begin_products();
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk += 2)
        SCORE((scores + half * (KEYS / 4)), swizzled(queries + tile + chunk),
              swizzled(keys + half * (KEYS / 2) * LINE + chunk), chunk);
    commit_products();
    await_products<0>();
    pin(scores);

    Pair weights[KEYS / 4];
    weigh(scores, weights, totals, scale, n.keys);
    for (Pair& each : weights) asm volatile("" : "+r"(each)::"memory");
    begin_products();
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) MIX(mixed, weights + 4 * i, swizzled(values + 16 * i * LINE), i);
    commit_products();
    await_products<0>();
    pin(mixed);

    // The results take the place of their queries, from where each thread can store whole chunks.
    uint4* rows = shared + tile + own * LINE;
    const float shares[] = {__frcp_rn(totals[0]), __frcp_rn(totals[1])};
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; i++)
      ((Pair*)&rows[place_of(i % 2 * 8 + lane / 4, i / 2)])[lane % 4] =
          pack(mixed[2 * i] * shares[i % 2], mixed[2 * i + 1] * shares[i % 2]);
    __syncwarp();
#pragma unroll
    for (unsigned i = lane; i < 16 * CHUNKS; i += 32)
      if (const int token = first + own + i / CHUNKS; token < n.queries)
        result[token * n.result_token + i % CHUNKS] = rows[place_of(i / CHUNKS, i % CHUNKS)];
    tile = next;
  }
}
