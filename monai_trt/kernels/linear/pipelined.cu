// A linear layer on Hopper. A block works on one tile after another, each of 128 tokens and COLUMNS products.
//
// One thread has the copy engine fetch tokens and weights, DEPTH terms at a time. Two warpgroups multiply. They keep a
// tile's products in 16 bits, and finish and store them piece by piece while the tensor cores work on the next tile.

constexpr int ROWS = 128, DEPTH = 64, RUNS = COLUMNS / 32;
constexpr int TOKEN_BYTES = 2 * ROWS * DEPTH, WEIGHT_BYTES = 2 * COLUMNS * DEPTH, BYTES = TOKEN_BYTES + WEIGHT_BYTES;
constexpr int GROUP = 8;  // tiles of rows that run side by side, and share their weights

struct __align__(64) TensorMap {
  char bytes[128];
};

struct Curve {
  float first, third, fifth;
};

__device__ inline float identity(float x, Curve) { return x; }
__device__ inline float leaky(float x, Curve curve) { return leaky(x, curve.first); }
__device__ inline float smooth(float x, Curve curve) { return smooth(x, curve.first, curve.third, curve.fifth); }

// A tile's first token, and its place among the tiles of columns.
__device__ inline int2 corner_of(int tile, const Sizes& n) {
  const int group = tile / (GROUP * n.column_tiles), place = tile - group * GROUP * n.column_tiles;
  const int height = min(n.row_tiles - group * GROUP, GROUP);
  return {(group * GROUP + place % height) * ROWS, place / height};
}

__device__ inline void fetch_operands(const TensorMap& source, const char* matrices, unsigned buffers,
                                      Ring<STAGES> ring, const Sizes& n) {
  for (int tile = blockIdx.x; tile < n.row_tiles * n.column_tiles; tile += gridDim.x) {
    const int2 corner = corner_of(tile, n);
    const char* weights = matrices + (long long)corner.y * n.steps * WEIGHT_BYTES;
    for (int step = 0; step < n.steps; step++, ring.advance(), weights += WEIGHT_BYTES) {
      const unsigned buffer = buffers + ring.at * BYTES;
      ring.await_free();
      ring.expect(BYTES);
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::
              "r"(buffer),
          "l"(&source), "r"(step * DEPTH), "r"(corner.x), "r"(ring.full())
          : "memory");
      fetch(buffer + TOKEN_BYTES, weights, WEIGHT_BYTES, ring.full());
    }
  }
}

// A thread's products of the last tile. Of each run of 32 columns, it has 8 side by side, in two rows that are 8 apart.
// With a gate, the products alternate between the value that is activated and its factor.
struct Kept {
  static constexpr int OUTPUTS = GATES ? 4 : 8;
  struct __align__(2 * OUTPUTS) Piece {
    Pair pairs[OUTPUTS / 2];
  };

  const Half* addend;
  Half* result;
  const float* scale;
  const Curve curve;
  const Sizes& n;
  Pair products[RUNS][2][4] = {};
  int row = n.tokens, column = 0;

  // result = activate(product) * factor * scale + addend. `meanwhile` gives the addends time to arrive.
  template <class Work>
  __device__ void store(int run, Work meanwhile) {
    const int first = column + 4 * OUTPUTS * run;
    auto exists = [&](int i) { return row + 8 * i < n.tokens && first < n.outputs; };
    auto offset = [&](int i) { return (long long)(row + 8 * i) * n.outputs + column + 4 * OUTPUTS * run; };
    Piece pieces[2];
    for (int i = 0; ADDS && i < 2; i++)
      if (exists(i)) pieces[i] = *(const Piece*)(addend + offset(i));
    __align__(16) float scales[OUTPUTS];
    for (int j = 0; ADDS && j < OUTPUTS; j += 4) *(float4*)&scales[j] = __ldg((const float4*)(scale + first + j));
    meanwhile();
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float x[8];
      for (int j = 0; j < 4; j++) ((float2*)x)[j] = unpack(products[run][i][j]);
      for (int j = 0; j < OUTPUTS; j++) x[j] = GATES ? ACTIVATION(x[2 * j], curve) * x[2 * j + 1] : ACTIVATION(x[j], curve);
      for (int j = 0; j < OUTPUTS; j += 2) {
        Pair& pair = pieces[i].pairs[j / 2];
        pair = ADDS ? pack(x[j] * scales[j] + unpack(pair).x, x[j + 1] * scales[j + 1] + unpack(pair).y)
                    : pack(x[j], x[j + 1]);
      }
      if (exists(i)) *(Piece*)(result + offset(i)) = pieces[i];
    }
  }
};

// `weights` has the scale and the bias in fp32, and then the matrix as [column tile][step][chunk][column][8].
extern "C" __global__ void __launch_bounds__(384, 1)
    pipelined(const __grid_constant__ TensorMap source, const Half* __restrict__ addend, Half* __restrict__ result,
              const float* __restrict__ weights, float first, float third, float fifth, const __grid_constant__ Sizes n) {
  extern __shared__ __align__(1024) char shared[];  // the buffers, and their barriers
  const unsigned buffers = __cvta_generic_to_shared(shared);
  const int padded = n.column_tiles * COLUMNS, group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  Ring<STAGES> ring = {buffers + STAGES * BYTES};
  if (threadIdx.x == 0) ring.start(1, 8);
  __syncthreads();
  await_previous_kernel();

  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 256) fetch_operands(source, (const char*)(weights + 2 * padded), buffers, ring, n);
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");

  const int lane = threadIdx.x % 32;
  Kept kept = {addend, result, weights, {first, third, fifth}, n};
  float sums[COLUMNS / 2];
  for (int tile = blockIdx.x; tile < n.row_tiles * n.column_tiles; tile += gridDim.x) {
    const int2 corner = corner_of(tile, n);
    const int row = corner.x + threadIdx.x / 32 * 16 + lane / 4, column = corner.y * RUNS * 4 * Kept::OUTPUTS;
    const float* bias = weights + padded + corner.y * COLUMNS;
    if (lane < RUNS) prefetch(bias + 32 * lane);
    if (ADDS && lane < RUNS) prefetch(weights + column + 32 * lane);
    for (int i = 0; ADDS && i < 2; i++)
      if (const int own = lane % 4 * 64;
          row + 8 * i < n.tokens && own < RUNS * 4 * Kept::OUTPUTS && column + own < n.outputs)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(addend + (long long)(row + 8 * i) * n.outputs + column + own));

    auto multiply = [&](bool is_first) {
      const unsigned buffer = buffers / 16 + ring.at * (BYTES / 16);
      ring.await_full();
      __syncwarp();
      begin_products();
#pragma unroll
      for (int chunk = 0; chunk < DEPTH / 8; chunk += 2)
        MULTIPLY(sums, swizzled(buffer + group * (TOKEN_BYTES / 32) + chunk),
                 matrix(buffer + TOKEN_BYTES / 16 + chunk * COLUMNS, COLUMNS, 8), !is_first || chunk);
      commit_products();
      await_products<1>();
      if (!is_first && lane == 0) ring.free_previous();
      ring.advance();
    };
#pragma unroll
    for (int run = 0; run < RUNS; run++)
      kept.store(run, [&] {
        if (!run || run < n.steps) multiply(!run);
      });
#pragma unroll 1
    for (int step = RUNS; step < n.steps; step++) multiply(false);

    float4 biases[RUNS][2];
    for (int i = 0; i < 2 * RUNS; i++) biases[i / 2][i % 2] = __ldg((const float4*)bias + i / 2 * 8 + lane % 4 * 2 + i % 2);
    await_products<0>();
    pin(sums);
    if (lane == 0) ring.free_previous();
#pragma unroll
    for (int i = 0; i < 8 * RUNS; i++) {
      const float2 added = ((float2*)biases)[i / 2];
      kept.products[i / 8][i % 2][i / 2 % 4] = pack(sums[2 * i] + added.x, sums[2 * i + 1] + added.y);
    }
    kept.row = row, kept.column = column + lane % 4 * Kept::OUTPUTS;
  }
#pragma unroll
  for (int run = 0; run < RUNS; run++) kept.store(run, [] {});
}
