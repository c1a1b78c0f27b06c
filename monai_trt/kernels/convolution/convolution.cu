// result = convolve(activate(source * scale + shift)) + bias + addend, with a 3x3x3 kernel and the channels last.
//
// With few channels, a convolution is held up by reading each input 27 times. Here a block keeps the weights of TILE
// output channels in shared memory. Each of its GROUPS warpgroups walks down a column of 8x8 voxels, and loads each
// plane once, with its border. The tensor cores read that plane at nine offsets, and add to the outputs above it, in it
// and below it at once.

constexpr int CHUNKS = INPUTS / 8;  // the tensor cores take 8 channels, or 16 bytes, as a unit
constexpr int PLACES = 100;         // in a plane with its border. Shared memory holds [chunk][PITCH][8]
constexpr int LOADERS = 128 / CHUNKS, LOADS = (PLACES + LOADERS - 1) / LOADERS;
constexpr int WEIGHTS = 27 * CHUNKS * TILE;  // as [y][x][chunk][z][output][8]
constexpr int SHARE = TILE / 2;              // the outputs of one plane that a thread holds
constexpr int ACROSS = (WIDTH + 7) / 8, WORKERS = BLOCKS * GROUPS;
constexpr long long AREA = HEIGHT * WIDTH, PLANES = (long long)(HEIGHT + 7) / 8 * ACROSS * DEPTH;

// What wgmma reads: where a matrix starts, and its steps to the next 8 channels and the next 8 rows, all in 16 bytes.
__device__ inline unsigned long long matrix(unsigned start, unsigned to_channels, unsigned to_rows) {
  return (start + (to_channels << 16)) | (unsigned long long)to_rows << 32;
}

// Keeps the compiler from moving its own use of the sums across a wgmma, which runs in the background.
__device__ inline void pin(float (&sums)[3 * SHARE]) {
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// One thread's part in fetching a column's planes. It always takes the same 8 channels.
struct Loader {
  const int chunk = threadIdx.x % 128 % CHUNKS, first = threadIdx.x % 128 / CHUNKS;
  int offsets[LOADS];  // negative in the padding
  uint4 values[LOADS];
  float scale[8], shift[8];

  __device__ bool has(int i) { return first < LOADERS && first + i * LOADERS < PLACES; }

  __device__ void aim(int top, int left) {
    for (int i = 0; i < LOADS; i++) {
      const int place = first + i * LOADERS, y = top - 1 + place / 10, x = left - 1 + place % 10;
      offsets[i] = has(i) && y >= 0 && y < HEIGHT && x >= 0 && x < WIDTH ? (y * WIDTH + x) * CHUNKS + chunk : -1;
    }
  }

  __device__ void load(const uint4* plane) {
    for (int i = 0; i < LOADS; i++) values[i] = offsets[i] < 0 ? uint4{} : plane[offsets[i]];
  }

  __device__ void normalise() {
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      if (!NORMALISES || offsets[i] < 0) continue;
      Pair* pairs = (Pair*)&values[i];
      for (int j = 0; j < 8; j += 2) {
        const float2 pair = unpack(pairs[j / 2]);
        pairs[j / 2] = pack(activate(pair.x * scale[j] + shift[j], SLOPE, SILU),
                            activate(pair.y * scale[j + 1] + shift[j + 1], SLOPE, SILU));
      }
    }
  }

  __device__ void store(uint4* plane, int group) {
    asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");  // until all four warps have read the last one
    for (int i = 0; i < LOADS; i++)
      if (has(i)) plane[chunk * PITCH + first + i * LOADERS] = values[i];
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(group + 1) : "memory");
  }
};

// Each warp has moments of its own in global memory, so their order of summing is fixed.
__device__ inline void hand_in(float4 (&sums)[TILE / 8], float4* moments) {
#pragma unroll
  for (int i = 0; i < TILE / 8; i++) {
    for (int j = 0; j < 4; j++) {
      float sum = ((float*)&sums[i])[j];
      for (int step = 4; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
      if (threadIdx.x % 32 < 4) atomicAdd((float*)&moments[4 * i] + j, sum);
    }
    sums[i] = {};
  }
}

extern "C" __global__ void __launch_bounds__(128 * GROUPS, 1)
    convolution(const uint4* __restrict__ source, const float* __restrict__ scale, const float* __restrict__ shift,
                const Pair* __restrict__ addend, Pair* __restrict__ result, float4* __restrict__ moments,
                const uint4* __restrict__ weights) {
  extern __shared__ uint4 shared[];
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // which tells the compiler that the warp agrees
  const int warp = threadIdx.x % 128 / 32, lane = threadIdx.x % 32;
  const int worker = blockIdx.x * GROUPS + group, sample = blockIdx.z;
  const int pair = blockIdx.y * TILE / 2 + lane % 4;  // this thread computes every fourth pair of channels from here
  const float2* bias = (const float2*)(weights + OUTPUTS / TILE * WEIGHTS) + pair;
  source += (long long)sample * DEPTH * AREA * CHUNKS;
  moments += ((sample * WORKERS + worker) * 4 + warp) * (OUTPUTS / 2) + pair;

  for (int i = threadIdx.x; i < WEIGHTS; i += 128 * GROUPS) shared[i] = weights[blockIdx.y * WEIGHTS + i];
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  uint4* plane = shared + WEIGHTS + group * CHUNKS * PITCH;
  const unsigned weights_at = __cvta_generic_to_shared(shared) / 16, plane_at = __cvta_generic_to_shared(plane) / 16;

  Loader loader;
  for (int i = 0; NORMALISES && i < 8; i++) {
    loader.scale[i] = scale[sample * INPUTS + 8 * loader.chunk + i];
    loader.shift[i] = shift[sample * INPUTS + 8 * loader.chunk + i];
  }
  float4 unsent[TILE / 8] = {};
  for (int i = 0; MOMENTS && lane < 4 && i < TILE / 8; i++) moments[4 * i] = {};

  // All columns, end to end, are shared out evenly.
  const int last = PLANES * (worker + 1) / WORKERS;
  for (int next = PLANES * worker / WORKERS; next < last;) {
    const int top = next / DEPTH / ACROSS * 8, left = next / DEPTH % ACROSS * 8;
    const int start = next % DEPTH, stop = min(DEPTH, start + last - next);
    const int y = top + 2 * warp, x = left + lane / 4;
    next += stop - start;

    float sums[3 * SHARE] = {};  // of the planes z + 1, z and z - 1
    loader.aim(top, left);
    loader.load(source + max(start - 1, 0) * AREA * CHUNKS);
    for (int z = max(start - 1, 0); z <= stop; z++) {
      const bool more = z < stop && z + 1 < DEPTH;
      const long long origin = (((long long)sample * DEPTH + z - 1) * AREA + y * WIDTH + x) * (OUTPUTS / 2) + pair;
      auto is_due = [&](int i) { return z > start && x < WIDTH && y + i % 2 < HEIGHT; };
      auto place = [&](int i) { return origin + i % 2 * WIDTH * (OUTPUTS / 2) + i / 2 * 4; };

      if (z < DEPTH) loader.normalise(), loader.store(plane, group);
      if (more) loader.load(source + (z + 1) * AREA * CHUNKS);
      Pair added[SHARE / 2];
      for (int i = 0; ADDS && i < SHARE / 2; i++)
        if (is_due(i)) added[i] = addend[BROADCASTS ? sample * (OUTPUTS / 2) + pair + i / 2 * 4 : place(i)];

      if (z < DEPTH) {
        const unsigned fresh = z >> 30;  // 0, which keeps the compiler from saving every address in a register
        pin(sums);  // other work from here to the wait would make the compiler run the products one by one
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int tap = 0; tap < 9; tap++)
#pragma unroll
          for (int chunk = 0; chunk < CHUNKS; chunk += 2)
            MULTIPLY(sums, matrix(plane_at + fresh + chunk * PITCH + tap / 3 * 10 + tap % 3, PITCH, 10),
                     matrix(weights_at + fresh + (tap * CHUNKS + chunk) * 3 * TILE, 3 * TILE, 8));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin(sums);
      }

#pragma unroll
      for (int i = 0; i < SHARE / 2; i++) {
        if (!is_due(i)) continue;
        const float2 offset = bias[i / 2 * 4], other = ADDS ? unpack(added[i]) : float2{};
        const float* done = &sums[2 * SHARE + 2 * i];
        const Pair rounded = pack(done[0] + offset.x + other.x, done[1] + offset.y + other.y);
        result[place(i)] = rounded;
        if (MOMENTS) add_to_moments(unsent[i / 2], rounded);
      }
#pragma unroll
      for (int i = 3 * SHARE - 1; i >= 0; i--) sums[i] = i < SHARE ? 0 : sums[i - SHARE];
      if (MOMENTS && (z == stop || z % 64 == 63)) hand_in(unsent, moments);  // long sums would lose a small variance
    }
  }
}
