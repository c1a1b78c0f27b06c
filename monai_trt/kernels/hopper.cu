// What the kernels for Hopper's tensor cores share.

// What wgmma reads: where a matrix starts, and its steps to the next 8 terms and the next 8 rows, all in 16 bytes.
__device__ inline unsigned long long matrix(unsigned start, unsigned to_terms, unsigned to_rows) {
  return (start + (to_terms << 16)) | (unsigned long long)to_rows << 32;
}

// The same for rows of 128 bytes whose chunks are swizzled, as the copy engine lays them out.
__device__ inline unsigned long long swizzled(unsigned start) { return matrix(start, 1, 64) | 1ull << 62; }

// Keeps the compiler from moving its own use of the sums across a wgmma, which runs in the background.
template <int COUNT>
__device__ inline void pin(float (&sums)[COUNT]) {
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the LATEST batches of wgmmas.
template <int LATEST>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory");
}

// Shows this thread's stores into shared memory to the tensor cores and the copy engine.
__device__ inline void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// 2 ** x
__device__ inline float exponential(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Buffers in shared memory that one side fills and the other frees, each in turn. Each has two barriers of 8 bytes.
template <int SIZE>
struct Ring {
  unsigned barriers;
  int at = 0, lap = 0;

  __device__ unsigned full() { return barriers + 16 * at; }
  __device__ unsigned previous_free() { return barriers + 16 * (at ? at - 1 : SIZE - 1) + 8; }
  __device__ void advance() {
    if (++at == SIZE) at = 0, lap ^= 1;
  }
  __device__ void await_full() { await(full(), lap); }
  __device__ void await_free() { await(full() + 8, lap ^ 1); }
  __device__ void free_previous() { arrive(previous_free()); }
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
  }

  __device__ void start(int fillers, int freers) {
    for (int i = 0; i < 2 * SIZE; i++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers + 8 * i), "r"(i % 2 ? freers : fillers));
    publish();
  }
  static __device__ void arrive(unsigned barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }
  static __device__ void await(unsigned barrier, int parity) {
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }
};

// Has the copy engine fetch bytes into shared memory, and count them at a barrier.
__device__ inline void fetch(unsigned to, const void* from, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}
