// One pass over memory, for the checks of each call. Both kernels take a `Result` and blocks of THREADS threads.

typedef unsigned long long U64;

// The blocks gather it in zeroed words, after which one more counts the blocks that have ended.
struct Result {
  unsigned *words, *on_host;
  U64 count;

  // The last block moves it to the host, and leaves zeros for the next launch.
  __device__ void hand_over() const {
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(words + count, 1) == gridDim.x - 1)) return;
    __threadfence();
    for (U64 i = threadIdx.x; i <= count; i += THREADS) on_host[i] = atomicExch(words + i, 0);
  }
};

// Bytes of one tensor. They are hashed in units of 16, and `first_unit` is their position in the tensor.
struct Chunk {
  const unsigned char* data;
  U64 bytes, first_unit, tensor;
};

// The words times odd factors, plus the position, through SplitMix64's finaliser.
__device__ inline U64 hashed(uint4 words, U64 position) {
  U64 x = words.x * FACTOR0 + words.y * FACTOR1 + words.z * FACTOR2 + words.w * FACTOR3 + (position + 1) * STEP;
  x = (x ^ x >> 30) * MIX0;
  x = (x ^ x >> 27) * MIX1;
  return x ^ x >> 31;
}

// At any alignment. Bytes past the end count as zeros, and are not read.
__device__ inline unsigned word_at(const Chunk& chunk, unsigned offset) {
  unsigned word = 0;
  for (unsigned i = 0; i < 4; i++)
    if (offset + i < chunk.bytes) word |= (unsigned)chunk.data[offset + i] << 8 * i;
  return word;
}

// A tensor's checksum is the sum of its units' hashes.
__device__ inline void add_hashes(U64* sums, const Chunk chunk) {
  const unsigned aligned = (U64)chunk.data % 16 ? 0 : chunk.bytes / 16;
  U64 sum = 0;
#pragma unroll 4
  for (unsigned unit = threadIdx.x; unit < aligned; unit += THREADS)
    sum += hashed(__ldcs((const uint4*)chunk.data + unit), chunk.first_unit + unit);
  for (unsigned at = 16 * (aligned + threadIdx.x); at < chunk.bytes; at += 16 * THREADS) {
    const uint4 words = {word_at(chunk, at), word_at(chunk, at + 4), word_at(chunk, at + 8), word_at(chunk, at + 12)};
    sum += hashed(words, chunk.first_unit + at / 16);
  }
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(sums + chunk.tensor, sum);
}

// The blocks take the chunks in turn.
extern "C" __global__ void __launch_bounds__(THREADS) checksums(const Result result, const Chunk* chunks, U64 count) {
  for (U64 index = blockIdx.x; index < count; index += gridDim.x) add_hashes((U64*)result.words, chunks[index]);
  result.hand_over();
}

// Keys order floats as unsigned numbers, with NaN beyond the infinities. A 16-bit float is a word's upper half.
__device__ inline void widen(unsigned& low, unsigned& high, unsigned bits) {
  const unsigned key = bits ^ ((unsigned)((int)bits >> 31) | 0x80000000u);
  low = min(low, key), high = max(high, key);
}

// The images of a tensor, which lie `step` values apart. Each has `blocks` blocks, and the tensor's end before `end`.
struct Images {
  const char* data;
  U64 values, step, kind, first, blocks, end;
};
enum { FP32, FP16, BF16 };

struct Tensors {
  Images each[TENSORS];
};

__device__ inline unsigned in_fp32(unsigned key, U64 kind) {
  const unsigned bits = key >> 31 ? key ^ 0x80000000u : ~key;
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(bits >> 16)));
  return kind == FP16 ? __float_as_uint(value) : kind == BF16 ? bits & 0xFFFF0000u : bits;
}

// Gives each image two keys of values in fp32: the complement of its least, and its largest.
extern "C" __global__ void __launch_bounds__(THREADS)
    extremes(const Result result, const __grid_constant__ Tensors tensors) {
  unsigned index = 0, block = blockIdx.x;
  while (blockIdx.x >= tensors.each[index].end) block = blockIdx.x - tensors.each[index++].end;
  const Images own = tensors.each[index];
  const unsigned image = block / (unsigned)own.blocks, size = own.kind == FP32 ? 4 : 2;
  const char* data = own.data + image * own.step * size;
  const U64 first = block % (unsigned)own.blocks * THREADS + threadIdx.x, stride = own.blocks * THREADS;
  const U64 bytes = own.values * size, head = min(-(U64)data % 16, bytes), units = (bytes - head) / 16;
  unsigned low = ~0u, high = 0;
#pragma unroll 4
  for (U64 unit = first; unit < units; unit += stride) {
    const uint4 loaded = ((const uint4*)(data + head))[unit];
    const unsigned words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    for (int i = 0; i < 4; i++) {
      widen(low, high, words[i]);
      if (size == 2) widen(low, high, words[i] << 16);
    }
  }
  // The few values before the first aligned unit, and those after the last.
  if (const U64 at = first * size < head ? first * size : first * size + 16 * units; at < bytes)
    widen(low, high, size == 2 ? (unsigned)*(const unsigned short*)(data + at) << 16 : *(const unsigned*)(data + at));
  for (int lanes = 16; lanes; lanes /= 2) {
    low = min(low, __shfl_down_sync(~0u, low, lanes));
    high = max(high, __shfl_down_sync(~0u, high, lanes));
  }
  if (threadIdx.x % 32 == 0 && low <= high) {
    unsigned least = ~0u, most = 0;  // a conversion may change the sign of a NaN
    widen(least, most, in_fp32(low, own.kind)), widen(least, most, in_fp32(high, own.kind));
    atomicMax(result.words + 2 * (own.first + image), ~least);
    atomicMax(result.words + 2 * (own.first + image) + 1, most);
  }
  result.hand_over();
}
