// A dense convolution with stride 1 and any small kernel, whose weights stream through shared memory.
//
// A block works on one box after another, each of BOX_Z x BOX_Y x BOX_X squares of 8x8 voxels. Seven warps fetch the
// patch around a box, DEPTH channels at a time, and normalise it on the way. One thread fetches the weights, in slabs
// of KERNEL_X taps. Two warpgroups multiply: the tensor cores read the patch at each tap's offset.
//
// With JOINED, a transposed convolution's phases lie side by side in one tile, with so many columns each. With a STACK,
// the 64 columns are the rows of the products, and so many squares their columns, which reads less shared memory.

constexpr int CHUNKS = DEPTH / 8;                   // the tensor cores take 8 channels, or 16 bytes, as a unit
constexpr int SQUARES = BOX_Z * BOX_Y * BOX_X / 2;  // of a warpgroup
constexpr int PATCH_Y = 8 * BOX_Y + (KERNEL_Y - 1) * DILATION_Y, PATCH_X = 8 * BOX_X + (KERNEL_X - 1) * DILATION_X;
constexpr int PLACES = (BOX_Z + (KERNEL_Z - 1) * DILATION_Z) * PATCH_Y * PATCH_X;
constexpr int PATCH = CHUNKS * PITCH;              // as [chunk][place][8]
constexpr int SLAB = KERNEL_X * CHUNKS * COLUMNS;  // as [x][chunk][column][8]
constexpr int LINES = KERNEL_Z * KERNEL_Y, STAGES = INPUTS / DEPTH, TILES = PADDED_OUTPUTS / COLUMNS;
constexpr int LOADERS = 224, IN_FLIGHT = 6;

__device__ constexpr int3 offset_of(int phase) {
  return {phase % SPREAD_X, phase / SPREAD_X % SPREAD_Y, phase / (SPREAD_X * SPREAD_Y)};
}

// A block's share of the work, but for its boxes.
struct Share {
  const Sizes& n;
  const int tile = blockIdx.y % TILES, phase = blockIdx.y / TILES % PHASES,
            split = IS_SPLIT ? blockIdx.y / (TILES * PHASES) : 0;
  const int first = IS_SPLIT ? DIVIDED(STAGES * split, n.splits) : 0,
            last = IS_SPLIT ? DIVIDED(STAGES * (split + 1), n.splits) : STAGES;
  const int3 offset = offset_of(phase);
};

__device__ inline int3 corner_of_box(int box, const Sizes& n) {
  const int row = DIVIDED(box, n.across), layer = DIVIDED(row, n.down);
  return {(box - row * n.across) * 8 * BOX_X, (row - layer * n.down) * 8 * BOX_Y, layer * BOX_Z};
}

__device__ constexpr int3 corner_of_square(int square) {
  return {square % BOX_X * 8, square / BOX_X % BOX_Y * 8, square / (BOX_X * BOX_Y)};
}

__device__ constexpr int place_in_patch(int3 voxel) { return (voxel.z * PATCH_Y + voxel.y) * PATCH_X + voxel.x; }

__device__ inline void fetch_weights(const uint4* weights, unsigned slabs_at, Ring<SLABS> slabs, const Sizes& n) {
  const Share share = {n};
  weights += PADDED_OUTPUTS / 4 + (share.phase * TILES + share.tile) * (STAGES * LINES * SLAB);
  for (int box = blockIdx.x; box < n.boxes; box += gridDim.x)
    for (int slab = share.first * LINES; slab < share.last * LINES; slab++, slabs.advance()) {
      slabs.await_free();
      slabs.expect(16 * SLAB);
      fetch(slabs_at + 16 * SLAB * slabs.at, weights + slab * SLAB, 16 * SLAB, slabs.full());
    }
}

// A thread always takes the same 8 of a stage's channels.
__device__ inline void fetch_patches(const uint4* source, const uint4* second, const float* scales, const float* shifts,
                                     float slope, uint4* shared, Ring<2> patches, const Sizes& n) {
  constexpr int STEP = LOADERS / CHUNKS;
  const Share share = {n};
  const int chunk = (threadIdx.x - 256) % CHUNKS;
  for (int box = blockIdx.x; box < n.boxes; box += gridDim.x) {
    int3 corner = corner_of_box(box, n);
    corner.x += (share.offset.x + LEAD_X) / SPREAD_X - PADDING_X;
    corner.y += (share.offset.y + LEAD_Y) / SPREAD_Y - PADDING_Y;
    corner.z += (share.offset.z + LEAD_Z) / SPREAD_Z - PADDING_Z;
    for (int stage = share.first; stage < share.last; stage++, patches.advance()) {
      const int channel = stage * DEPTH + 8 * chunk;
      const bool is_second = SECOND_INPUTS && channel >= FIRST_INPUTS;
      const int row = (is_second ? SECOND_INPUTS : FIRST_INPUTS) / 8;
      const uint4* from =
          (is_second ? second - FIRST_INPUTS / 8 : source) + (long long)blockIdx.z * n.source_voxels * row + channel / 8;
      float scale[8], shift[8];
      for (int i = 0; NORMALISES && i < 8; i++)
        scale[i] = scales[blockIdx.z * (n.scale_step & ~7) + channel + i], shift[i] = shifts[blockIdx.z * (n.scale_step & ~7) + channel + i];

      patches.await_free();
#pragma unroll 1
      for (unsigned first = (threadIdx.x - 256) / CHUNKS; first < PLACES; first += IN_FLIGHT * STEP) {
        uint4 values[IN_FLIGHT];
        bool exists[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
          const unsigned place = first + i * STEP, x = corner.x + place % PATCH_X;
          const unsigned y = corner.y + place / PATCH_X % PATCH_Y, z = corner.z + place / (PATCH_X * PATCH_Y);
          exists[i] = place < PLACES && x < n.source_x && y < n.source_y && z < n.source_z;
          values[i] = exists[i] ? __ldg(from + (unsigned long long)((z * n.source_y + y) * n.source_x + x) * row) : uint4{};
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
          if (NORMALISES && exists[i]) normalise(values[i], scale, shift, slope);
          if (first + i * STEP < PLACES) shared[patches.at * PATCH + chunk * PITCH + first + i * STEP] = values[i];
        }
      }
      publish();
      patches.arrive(patches.full());
    }
  }
}

// Eight channels of a voxel. They are apart in an image whose channels come first.
__device__ inline uint4 load_voxel(const Half* image, long long voxels, int voxel, int channel) {
  image += blockIdx.z * voxels * OUTPUTS;
  if (OUTPUTS % 8 == 0) return __ldg((const uint4*)(image + (long long)voxel * OUTPUTS + channel));
  uint4 values = {};
  for (int i = 0; i < 8; i++)
    if (channel + i < OUTPUTS) ((Half*)&values)[i] = image[(channel + i) * voxels + voxel];
  return values;
}

__device__ inline void store_voxel(Half* image, long long voxels, int voxel, int channel, uint4 values) {
  image += blockIdx.z * voxels * OUTPUTS;
  if (OUTPUTS % 8 == 0) *(uint4*)(image + (long long)voxel * OUTPUTS + channel) = values;
  for (int i = 0; OUTPUTS % 8 && i < 8; i++)
    if (channel + i < OUTPUTS) image[(channel + i) * voxels + voxel] = ((Half*)&values)[i];
}

// From each lane's moments of 8 channels to the warp's of one, which is the (lane / 4)-th.
__device__ inline float2 warp_moments(float4 (&moments)[4]) {
  float* values = (float*)moments;
#pragma unroll
  for (int round = 0; round < 3; round++) {
    const int half = 8 >> round;
    const bool is_upper = threadIdx.x & 2 * half;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (i >= half) continue;
      const float low = values[i], high = values[half + i];
      values[i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, 2 * half);
    }
  }
  return {values[0], values[1]};
}

// Swaps the rows and columns of 8 by 8 values, of which each lane has a pair.
__device__ inline Pair transposed(Pair pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The end of a box with a STACK. A thread has the sums of two of its warp's 16 channels, for two voxels of each line.
// The rows are so ordered that, transposed, it has 4 channels in a row of one voxel.
template <class VoxelAt>
__device__ inline void store_swapped(const float* sums, const Half* addend, Half* result, float2* moments,
                                     const float* biases, int first_channel, long long voxels, VoxelAt voxel_at,
                                     float after_slope, float last_slope) {
  const int lane = threadIdx.x % 32, channel = first_channel + lane / 8 * 4 + lane / 4 % 2;
  const float bias[] = {__ldg(biases + channel), __ldg(biases + channel + 2)};
  const long long start = blockIdx.z * voxels * OUTPUTS + first_channel + lane % 4 * 4;
  Pair common[2] = {};
  for (int j = 0; BROADCASTS && j < 2; j++) common[j] = 0x10001u * addend[blockIdx.z * OUTPUTS + channel + 2 * j];
  float4 seen[2] = {};
#pragma unroll
  for (int square = 0; square < SQUARES; square++) {
    uint2 added[8] = {};
    for (int line = 0; ADDS && !BROADCASTS && line < 8; line++)
      if (const long long voxel = voxel_at(square, line); voxel >= 0)
        added[line] = __ldg((const uint2*)(addend + start + voxel * OUTPUTS));
#pragma unroll
    for (int line = 0; line < 8; line++) {
      Pair pairs[2];
      for (int j = 0; j < 2; j++) {
        const Pair other = !ADDS || BROADCASTS ? common[j] : transposed(j ? added[line].y : added[line].x);
        const float* own = sums + 32 * square + 4 * line + 2 * j;
        pairs[j] = transposed(finished(own, {bias[j], bias[j]}, other, after_slope, last_slope));
      }
      const long long voxel = voxel_at(square, line);
      if (voxel < 0) continue;
      *(uint2*)(result + start + voxel * OUTPUTS) = {pairs[0], pairs[1]};
      for (int j = 0; GIVES_MOMENTS && j < 2; j++) add_to_moments(seen[j], pairs[j]);
    }
  }
  if (!GIVES_MOMENTS) return;
  for (int step = 4; step < 32; step *= 2)
    for (float& sum : (float(&)[8])seen) sum += __shfl_xor_sync(~0u, sum, step);
  for (int j = 0; lane < 4 && j < 2; j++) atomicAdd((float4*)(moments + first_channel + 4 * lane) + j, seen[j]);
}

extern "C" __global__ void __launch_bounds__(512, 1)
    streamed(const uint4* __restrict__ source, const uint4* __restrict__ second, const float* __restrict__ scale,
             const float* __restrict__ shift, const Half* __restrict__ addend, Half* __restrict__ result,
             float2* __restrict__ moments, const uint4* __restrict__ weights, float before_slope, float after_slope,
             float last_slope, const Sizes n) {
  extern __shared__ __align__(128) uint4 shared[];  // the slabs, two patches, and the barriers
  const unsigned slabs_at = __cvta_generic_to_shared(shared), patches_at = slabs_at + 16 * SLABS * SLAB;
  Ring<2> patches = {patches_at + 32 * PATCH};
  Ring<SLABS> slabs = {patches.barriers + 32};
  if (threadIdx.x == 0) patches.start(LOADERS, 8), slabs.start(1, 8);
  __syncthreads();
  if (threadIdx.x < 256 + LOADERS) await_previous_kernel();  // which does not change the weights

  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // which tells the compiler that the warp agrees
  if (group >= 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    if (threadIdx.x < 256 + LOADERS)
      fetch_patches(source, second, scale, shift, before_slope, shared + SLABS * SLAB, patches, n);
    if (threadIdx.x == 256 + LOADERS) fetch_weights(weights, slabs_at, slabs, n);
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");

  // The columns are so ordered that a thread has 8 channels in a row out of each 32.
  const Share share = {n};
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_channel = share.tile * COLUMNS + lane % 4 * 8;
  const long long voxels = (unsigned)n.result_voxels;
  const int3 own = corner_of_square(group * SQUARES);
  // Each warp has moments of its own in global memory, so their order of summing is fixed.
  moments += ((((long long)blockIdx.z * PHASES + share.phase) * gridDim.x + blockIdx.x) * 8 + warp) * OUTPUTS + lane / 4;
  for (int channel = first_channel; GIVES_MOMENTS && !IS_SPLIT && channel < first_channel + COLUMNS; channel += 32)
    if (channel + lane / 4 < OUTPUTS) moments[channel] = {};
  __syncwarp();

  for (int box = blockIdx.x; box < n.boxes; box += gridDim.x) {
    const int3 corner = corner_of_box(box, n);
    int3 offset = share.offset;
    auto voxel_at = [&](int index, int line) {  // of a square, or -1 beyond the result
      const int3 square = corner_of_square(index);
      const int x = (corner.x + own.x + square.x + lane / 4) * SPREAD_X + offset.x;
      const int y = (corner.y + own.y + square.y + line) * SPREAD_Y + offset.y;
      const int z = (corner.z + own.z + square.z) * SPREAD_Z + offset.z;
      return x < n.result_x && y < n.result_y && z < n.result_z ? (z * n.result_y + y) * n.result_x + x : -1;
    };
    auto voxel = [&](int i) { return voxel_at(i / 2, warp % 4 * 2 + i % 2); };  // a thread has two in each square
    for (int i = 0; ADDS && !BROADCASTS && !IS_SPLIT && !JOINED && OUTPUTS % 8 == 0 && i < 2 * SQUARES; i++)
      if (const int channel = share.tile * COLUMNS + lane % 4 * 32;
          voxel(i) >= 0 && lane % 4 * 32 < COLUMNS && channel < OUTPUTS)
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(addend + (blockIdx.z * voxels + voxel(i)) * OUTPUTS + channel));

    float sums[SQUARES][COLUMNS / 2] = {};
    for (auto& square : sums) pin(square);
#pragma unroll 1
    for (int stage = share.first; stage < share.last; stage++, patches.advance()) {
      patches.await_full();
      // With one group behind the other, the tensor cores stay busy while either stores its results.
      if (group && box == blockIdx.x && stage == share.first) __nanosleep(1000);
#pragma unroll 1
      for (int line = 0; line < LINES; line++, slabs.advance()) {
        const int3 tap = {0, line % KERNEL_Y * DILATION_Y, line / KERNEL_Y * DILATION_Z};
        const unsigned patch = patches_at / 16 + patches.at * PATCH + place_in_patch(own) + place_in_patch(tap);
        const unsigned slab = slabs_at / 16 + slabs.at * SLAB;
        slabs.await_full();
        begin_products();
#pragma unroll
        for (int x = 0; x < KERNEL_X; x++)
#pragma unroll
          for (int chunk = 0; chunk < CHUNKS; chunk += 2)
#pragma unroll
            for (int i = 0; i < SQUARES; i += max(STACK, 1)) {
              const unsigned first = patch + chunk * PITCH + place_in_patch(corner_of_square(i)) + x * DILATION_X;
              const auto values = matrix(first, PITCH, PATCH_X);
              const auto taps = matrix(slab + (x * CHUNKS + chunk) * COLUMNS, COLUMNS, 8);
              MULTIPLY(((float*)sums[i]), STACK ? taps : values, STACK ? values : taps, true);
            }
        commit_products();
        await_products<1>();
        if (lane == 0 && (line || stage > share.first)) slabs.free_previous();
        if (lane == 0 && !line && stage > share.first) patches.free_previous();
      }
    }
    await_products<0>();
    for (auto& square : sums) pin(square);
    if (lane == 0) slabs.free_previous(), patches.free_previous();

    if (STACK) {
      const int channel = share.tile * COLUMNS + warp % 4 * 16;
      store_swapped((float*)sums, addend, result, moments - lane / 4, (const float*)weights, channel, voxels, voxel_at,
                    after_slope, last_slope);
      continue;
    }
#pragma unroll
    for (int run = 0; run < COLUMNS / 32; run++) {
      const int column = first_channel + 32 * run, channel = JOINED ? column % max(JOINED, 1) : column;
      if (JOINED) offset = offset_of(column / max(JOINED, 1));
      auto pair_of = [&](int i, int j) { return &sums[i / 2][16 * run + 4 * j + i % 2 * 2]; };
      auto is_due = [&](int i) { return voxel(i) >= 0 && (OUTPUTS == PADDED_OUTPUTS || channel < OUTPUTS); };
      if (IS_SPLIT) {
        float* partial =
            (float*)result + (blockIdx.z * n.splits + share.split) * voxels * PADDED_OUTPUTS + channel;
#pragma unroll
        for (int i = 0; i < 2 * SQUARES; i++)
          for (int j = 0; j < 4 && voxel(i) >= 0; j += 2)
            *(float4*)(partial + (long long)voxel(i) * PADDED_OUTPUTS + 2 * j) = {
                pair_of(i, j)[0], pair_of(i, j)[1], pair_of(i, j + 1)[0], pair_of(i, j + 1)[1]};
        continue;
      }
      const float2* bias = (const float2*)weights + channel / 2;
      float4 seen[4] = {};
#pragma unroll
      for (int first = 0; first < 2 * SQUARES; first += 4) {
        uint4 values[4] = {};
#pragma unroll
        for (int i = first; ADDS && i < min(first + 4, 2 * SQUARES); i++)
          if (is_due(i))
            values[i % 4] =
                BROADCASTS ? load_voxel(addend, 1, 0, channel) : load_voxel(addend, voxels, voxel(i), channel);
#pragma unroll
        for (int i = first; i < min(first + 4, 2 * SQUARES); i++) {
          if (!is_due(i)) continue;
          Pair* pairs = (Pair*)&values[i % 4];
          for (int j = 0; j < 4; j++)
            pairs[j] = finished(pair_of(i, j), __ldg(bias + j), pairs[j], after_slope, last_slope);
          store_voxel(result, voxels, voxel(i), channel, values[i % 4]);
          for (int j = 0; GIVES_MOMENTS && j < 4; j++) add_to_moments(seen[j], pairs[j]);
        }
      }
      if (!GIVES_MOMENTS) continue;
      if (const float2 total = warp_moments(seen); channel + lane / 4 < OUTPUTS) atomicAdd(moments + channel, total);
    }
  }
}
