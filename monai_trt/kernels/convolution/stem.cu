// A convolution of an image with few channels, which come first, as in a network's first layer.
//
// A block computes BOX_Z x BOX_Y lines of 16 voxels, four in each warp. It keeps the patch around them in shared memory,
// as words of two neighbours along x. Each word is a pair of terms for the tensor cores, so no value is gathered alone.

constexpr int BOX_Y = 16 / BOX_Z, RUNS = COLUMNS / 16, PAIRS_X = (KERNEL_X + 1) / 2;
constexpr int PAIRS = INPUTS * KERNEL_Z * KERNEL_Y * PAIRS_X, STEPS = (PAIRS + 7) / 8;
constexpr int PATCH_Z = (BOX_Z - 1) * STRIDE_Z + (KERNEL_Z - 1) * DILATION_Z + 1;
constexpr int PATCH_Y = (BOX_Y - 1) * STRIDE_Y + (KERNEL_Y - 1) * DILATION_Y + 1, PATCH_X = 15 * STRIDE_X + 2 * PAIRS_X;
constexpr int PLACES = INPUTS * PATCH_Z * PATCH_Y * PATCH_X;
constexpr int ROUNDS = (PLACES - 1) / (128 * 12) + 1, IN_FLIGHT = (PLACES - 1) / (128 * ROUNDS) + 1;
constexpr int LOADS = ROUNDS * IN_FLIGHT;    // of a thread
constexpr int APART = STRIDE_X % 2 ? 1 : 2;  // the places at which words start

// The word of a pair of terms in the first voxel's window, and the mask of those that exist.
__device__ inline uint2 word_of(unsigned pair) {
  const unsigned x = pair % PAIRS_X * 2, line = pair / PAIRS_X, y = line % KERNEL_Y * DILATION_Y;
  const unsigned plane = line / (KERNEL_Y * KERNEL_Z) * PATCH_Z + line / KERNEL_Y % KERNEL_Z * DILATION_Z;
  return pair < PAIRS ? uint2{((plane * PATCH_Y + y) * PATCH_X + x) / APART, x + 1 < KERNEL_X ? ~0u : 0xFFFFu} : uint2{};
}

__device__ inline void multiply(float (&sums)[4], const Pair (&a)[4], Pair first, Pair second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(first), "r"(second));
}

// Four channels of a voxel. They are apart in an image whose channels come first.
__device__ inline uint2 load_voxel(const Half* image, int voxels, int voxel, int channel) {
  image += (long long)blockIdx.z * voxels * OUTPUTS;
  if (OUTPUTS % 8 == 0) return __ldg((const uint2*)(image + (voxel * OUTPUTS + channel)));
  Pair values[4];
  for (int i = 0; i < 4; i++) values[i] = __ldg(image + (min(channel + i, OUTPUTS - 1) * voxels + voxel));
  return {values[0] | values[1] << 16, values[2] | values[3] << 16};
}

__device__ inline void store_voxel(Half* image, int voxels, int voxel, int channel, uint2 values) {
  image += (long long)blockIdx.z * voxels * OUTPUTS;
  if (OUTPUTS % 8 == 0) *(uint2*)(image + (voxel * OUTPUTS + channel)) = values;
  for (int i = 0; OUTPUTS % 8 && i < 4; i++)
    if (channel + i < OUTPUTS) image[(channel + i) * voxels + voxel] = ((Half*)&values)[i];
}

extern "C" __global__ void __launch_bounds__(128, RUNS == 1 ? 6 : RUNS == 2 ? 4 : 3)
    stem(const Half* __restrict__ source, const void* no_second, const void* no_scale, const void* no_shift,
         const Half* __restrict__ addend, Half* __restrict__ result, float4* __restrict__ moments,
         const uint4* __restrict__ weights, float, float after_slope, float last_slope, const Sizes n) {
  __shared__ Pair words[1 + 128 * LOADS / APART];  // the first is spare
  __shared__ uint2 pairs[8 * STEPS];
  __shared__ float4 seen[GIVES_MOMENTS ? 32 : 1][COLUMNS / 2 + 1];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = DIVIDED(blockIdx.x, n.across), layer = DIVIDED(row, n.down);
  const int3 corner = {int(blockIdx.x - row * n.across) * 16, (row - layer * n.down) * BOX_Y, layer * BOX_Z};
#pragma unroll 1
  for (int pair = threadIdx.x; pair < 8 * STEPS; pair += 128) pairs[pair] = word_of(pair);
  await_previous_kernel();

  source += (long long)blockIdx.z * INPUTS * n.source_z * n.source_y * n.source_x;
#pragma unroll 1
  for (int first = threadIdx.x; first < 128 * LOADS; first += 128 * IN_FLIGHT) {
    Half values[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {  // with no branch, which would wait for each load
      const unsigned place = first + 128 * i, line = place / PATCH_X, plane = line / PATCH_Y;
      const unsigned x = corner.x * STRIDE_X - PADDING_X + place % PATCH_X;
      const unsigned y = corner.y * STRIDE_Y - PADDING_Y + line % PATCH_Y;
      const unsigned z = corner.z * STRIDE_Z - PADDING_Z + plane % PATCH_Z;
      const unsigned exists = -((place < PLACES) & (x < n.source_x) & (y < n.source_y) & (z < n.source_z));
      values[i] = source[(((plane / PATCH_Z * n.source_z + z) * n.source_y + y) * n.source_x + x) & exists] & exists;
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      Half* own = (Half*)(words + 1) + (first + 128 * i) * (2 / APART);
      own[0] = own[APART - 2] = values[i];
    }
  }
  __syncthreads();

  // The columns are so ordered that a thread has 4 channels in a row out of each 16.
  const int z = 4 * warp / BOX_Y, y = 4 * warp % BOX_Y;
  const Pair* window = words + 1 + ((z * STRIDE_Z * PATCH_Y + y * STRIDE_Y) * PATCH_X + lane / 4 * STRIDE_X) / APART;
  const uint4* matrix = weights + PADDED_OUTPUTS / 4 + blockIdx.y * (STEPS * RUNS * 32) + lane;
  float sums[4][2 * RUNS][4] = {};
#pragma unroll 2
  for (int step = 0; step < STEPS; step++) {
    const uint2 own[] = {pairs[8 * step + lane % 4], pairs[8 * step + 4 + lane % 4]};
    uint4 columns[RUNS];
    for (int run = 0; run < RUNS; run++) columns[run] = matrix[(step * RUNS + run) * 32];
#pragma unroll
    for (int line = 0; line < 4; line++) {
      Pair a[4];
      for (int i = 0; i < 4; i++)
        a[i] = window[own[i / 2].x + (line * STRIDE_Y * PATCH_X + i % 2 * 8 * STRIDE_X) / APART] & own[i / 2].y;
      for (int run = 0; run < RUNS; run++) {
        multiply(sums[line][2 * run], a, columns[run].x, columns[run].y);
        multiply(sums[line][2 * run + 1], a, columns[run].z, columns[run].w);
      }
    }
  }

  const int voxels = n.result_z * n.result_y * n.result_x, x = corner.x + lane / 4;
  const int first_voxel = ((corner.z + z) * n.result_y + corner.y + y) * n.result_x + x;
  const int lines = corner.z + z < n.result_z ? n.result_y - corner.y - y : 0;
  float4 own[2 * RUNS] = {};
  auto voxel = [&](int i) { return first_voxel + i / 2 * n.result_x + i % 2 * 8; };
  auto channel_of = [&](int run) { return int(blockIdx.y * COLUMNS + 16 * run + lane % 4 * 4); };
  auto is_due = [&](int i, int run) {
    return i / 2 < lines && x + i % 2 * 8 < n.result_x && (OUTPUTS == PADDED_OUTPUTS || channel_of(run) < OUTPUTS);
  };
  float2 biases[RUNS][2];
  for (int i = 0; i < 2 * RUNS; i++) biases[i / 2][i % 2] = __ldg((const float2*)weights + channel_of(i / 2) / 2 + i % 2);
  constexpr int BATCH = RUNS == 1 ? 4 : 2;  // voxels whose addends are in flight together
#pragma unroll
  for (int first = 0; first < 8; first += BATCH) {
    uint2 values[BATCH][RUNS] = {};
#pragma unroll
    for (int k = 0; ADDS && k < BATCH * RUNS; k++) {
      const int i = first + k / RUNS, run = k % RUNS, place = BROADCASTS || !is_due(i, run) ? 0 : voxel(i);
      values[i - first][run] = load_voxel(addend, BROADCASTS ? 1 : voxels, place, is_due(i, run) ? channel_of(run) : 0);
    }
#pragma unroll
    for (int k = 0; k < BATCH * RUNS; k++) {
      const int i = first + k / RUNS, run = k % RUNS;
      if (!is_due(i, run)) continue;
      for (int j = 0; j < 2; j++) {
        Pair& pair = j ? values[i - first][run].y : values[i - first][run].x;
        pair = finished(&sums[i / 2][2 * run + j][i % 2 * 2], biases[run][j], pair, after_slope, last_slope);
        if (GIVES_MOMENTS) add_to_moments(own[2 * run + j], pair);
      }
      store_voxel(result, voxels, voxel(i), channel_of(run), values[i - first][run]);
    }
  }
  if (!GIVES_MOMENTS) return;
  for (int i = 0; i < 2 * RUNS; i++) seen[threadIdx.x / 4][i / 2 * 8 + lane % 4 * 2 + i % 2] = own[i];
  __syncthreads();
  if (const int channel = blockIdx.y * COLUMNS + threadIdx.x; threadIdx.x < COLUMNS && channel < OUTPUTS) {
    float2 total = {};
    for (const auto& each : seen) total.x += ((float2*)each)[threadIdx.x].x, total.y += ((float2*)each)[threadIdx.x].y;
    ((float2*)moments)[((long long)blockIdx.z * gridDim.x + blockIdx.x) * OUTPUTS + channel] = total;
  }
}
