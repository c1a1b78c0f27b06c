// A 3x3x3 convolution whose weights stay in shared memory.
//
// With few channels, a convolution is held up by reading each input 27 times. Here a block keeps the weights of COLUMNS
// output channels in shared memory. Each of its GROUPS warpgroups walks down a column of 8x8 voxels, and loads each
// plane once, with its border. The tensor cores read that plane at nine offsets, and add to the outputs above it, in it
// and below it at once.

constexpr int CHUNKS = INPUTS / 8;  // the tensor cores take 8 channels, or 16 bytes, as a unit
constexpr int PLACES = 100;         // in a plane with its border. Shared memory holds [chunk][PITCH][8]
constexpr int LOADERS = 128 / CHUNKS, LOADS = (PLACES + LOADERS - 1) / LOADERS;
constexpr int WEIGHTS = 27 * CHUNKS * COLUMNS;  // as [y][x][chunk][z][output][8]
constexpr int SHARE = COLUMNS / 2;              // the outputs of one plane that a thread holds

// One thread's part in fetching a column's planes. It always takes the same 8 channels.
struct Loader {
  const int chunk = threadIdx.x % 128 % CHUNKS, first = threadIdx.x % 128 / CHUNKS;
  const bool is_second = SECOND_INPUTS && chunk >= FIRST_INPUTS / 8;
  const int row = (is_second ? SECOND_INPUTS : FIRST_INPUTS) / 8, own = chunk - is_second * FIRST_INPUTS / 8;
  const uint4* next;   // plane
  int offsets[LOADS];  // negative in the padding
  uint4 values[LOADS];
  float scale[8], shift[8];

  __device__ bool has(int i) { return first < LOADERS && first + i * LOADERS < PLACES; }

  __device__ void aim(const uint4* source, const uint4* second, int z, int top, int left, const Sizes& n) {
    next = (is_second ? second : source) + (long long)(blockIdx.z * (long long)n.depth + z) * (n.area * row);
    for (int i = 0; i < LOADS; i++) {
      const int place = first + i * LOADERS, y = top - 1 + place / 10, x = left - 1 + place % 10;
      offsets[i] = has(i) && y >= 0 && y < n.height && x >= 0 && x < n.width ? (y * n.width + x) * row + own : -1;
    }
  }

  __device__ void load(const Sizes& n) {
    for (int i = 0; i < LOADS; i++) values[i] = offsets[i] < 0 ? uint4{} : __ldg(next + offsets[i]);
    next += n.area * row;
  }

  __device__ void store(uint4* plane, int group, float slope) {
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      if (NORMALISES && offsets[i] >= 0) normalise(values[i], scale, shift, slope);
    asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");  // until all four warps have read the last one
    for (int i = 0; i < LOADS; i++)
      if (has(i)) plane[chunk * PITCH + first + i * LOADERS] = values[i];
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(group + 1) : "memory");
  }
};

// Each warp has moments of its own in global memory, so their order of summing is fixed.
__device__ inline void hand_in(float4 (&sums)[COLUMNS / 8], float4* moments) {
#pragma unroll
  for (int i = 0; i < COLUMNS / 8; i++) {
    for (int j = 0; j < 4; j++) {
      float sum = ((float*)&sums[i])[j];
      for (int step = 4; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
      if (threadIdx.x % 32 < 4) atomicAdd((float*)&moments[4 * i] + j, sum);
    }
    sums[i] = {};
  }
}

extern "C" __global__ void __launch_bounds__(128 * GROUPS, 1)
    resident(const uint4* __restrict__ source, const uint4* __restrict__ second, const float* __restrict__ scale,
             const float* __restrict__ shift, const Pair* __restrict__ addend, Pair* __restrict__ result,
             float4* __restrict__ moments, const uint4* __restrict__ weights, float before_slope, float after_slope,
             float last_slope, const Sizes n) {
  extern __shared__ uint4 shared[];
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // which tells the compiler that the warp agrees
  const int warp = threadIdx.x % 128 / 32, lane = threadIdx.x % 32;
  const int workers = gridDim.x * GROUPS, worker = blockIdx.x * GROUPS + group, sample = blockIdx.z;
  const int pair = blockIdx.y * COLUMNS / 2 + lane % 4;  // this thread computes every fourth pair of channels from here
  const float2* bias = (const float2*)weights + pair;
  weights += PADDED_OUTPUTS / 4 + blockIdx.y * WEIGHTS;
  moments += ((sample * workers + worker) * 4 + warp) * (OUTPUTS / 2) + pair;

  for (int i = threadIdx.x; i < WEIGHTS; i += 128 * GROUPS) shared[i] = weights[i];
  publish();
  __syncthreads();
  await_previous_kernel();
  uint4* plane = shared + WEIGHTS + group * CHUNKS * PITCH;
  const unsigned weights_at = __cvta_generic_to_shared(shared) / 16, plane_at = __cvta_generic_to_shared(plane) / 16;

  Loader loader;
  for (int i = 0; NORMALISES && i < 8; i++) {
    loader.scale[i] = scale[sample * (n.scale_step & ~7) + 8 * loader.chunk + i];
    loader.shift[i] = shift[sample * (n.scale_step & ~7) + 8 * loader.chunk + i];
  }
  float4 unsent[COLUMNS / 8] = {};
  for (int i = 0; GIVES_MOMENTS && lane < 4 && i < COLUMNS / 8; i++) moments[4 * i] = {};

  // All columns, end to end, are shared out evenly.
  const int planes = (n.height + 7) / 8 * n.across * n.depth, each = planes / workers, extra = planes % workers;
  const int last = each * (worker + 1) + extra * (worker + 1) / workers;
  for (int next = each * worker + extra * worker / workers; next < last;) {
    const int column = DIVIDED(next, n.depth), row = DIVIDED(column, n.across);
    const int top = row * 8, left = (column - row * n.across) * 8;
    const int start = next - column * n.depth, stop = min(n.depth, start + last - next);
    const int y = top + 2 * warp, x = left + lane / 4, from = max(start - 1, 0);
    next += stop - start;

    float sums[3 * SHARE] = {};  // of the planes z + 1, z and z - 1
    loader.aim(source, second, from, top, left, n);
    loader.load(n);
    const int rows = x < n.width ? n.height - y : 0;  // of this thread's two, and more if both exist
    // The thread's first voxel in plane z - 1, among those of all samples.
    long long voxel = ((long long)sample * n.depth + from - 1) * n.area + y * n.width + x;
    for (int z = from; z <= stop; z++, voxel += n.area) {
      const bool more = z < stop && z + 1 < n.depth;
      auto is_due = [&](int i) { return z > start && i % 2 < rows; };
      auto place = [&](int i) { return (voxel + i % 2 * n.width) * (OUTPUTS / 2) + pair + i / 2 * 4; };

      if (z < n.depth) loader.store(plane, group, before_slope);
      if (more) loader.load(n);
      Pair added[SHARE / 2] = {};
      for (int i = 0; ADDS && i < SHARE / 2; i++)
        if (is_due(i)) added[i] = addend[BROADCASTS ? sample * (OUTPUTS / 2) + pair + i / 2 * 4 : place(i)];

      if (z < n.depth) {
        const unsigned fresh = z >> 30;  // 0, which keeps the compiler from saving every address in a register
        pin(sums);  // other work from here to the wait would make the compiler run the products one by one
        begin_products();
#pragma unroll
        for (int tap = 0; tap < 9; tap++)
#pragma unroll
          for (int chunk = 0; chunk < CHUNKS; chunk += 2)
            MULTIPLY(sums, matrix(plane_at + fresh + chunk * PITCH + tap / 3 * 10 + tap % 3, PITCH, 10),
                     matrix(weights_at + fresh + (tap * CHUNKS + chunk) * 3 * COLUMNS, 3 * COLUMNS, 8), true);
        commit_products();
        await_products<0>();
        pin(sums);
      }

#pragma unroll
      for (int i = 0; i < SHARE / 2; i++) {
        if (!is_due(i)) continue;
        const Pair rounded = finished(&sums[2 * SHARE + 2 * i], bias[i / 2 * 4], added[i], after_slope, last_slope);
        if (OUTPUTS % 8 == 0) result[place(i)] = rounded;
        for (int j = 0; OUTPUTS % 8 && j < 2; j++)  // then the channels come first
          if (const long long channel = 2 * (pair + i / 2 * 4) + j; channel < OUTPUTS)
            ((Half*)result)[(sample * (OUTPUTS - 1) + channel) * n.voxels + voxel + i % 2 * n.width] = rounded >> 16 * j;
        if (GIVES_MOMENTS) add_to_moments(unsent[i / 2], rounded);
      }
#pragma unroll
      for (int i = 3 * SHARE - 1; i >= 0; i--) sums[i] = i < SHARE ? 0 : sums[i - SHARE];
      if (GIVES_MOMENTS && (z == stop || z % 64 == 63))
        hand_in(unsent, moments);  // long sums would lose a small variance
    }
  }
}
