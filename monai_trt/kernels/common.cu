// Precedes each kernel's source. HALF is "f16" or "bf16", and a Pair holds two of them.

typedef unsigned short Half;
typedef unsigned int Pair;

__device__ inline Pair pack(float low, float high) {
  Pair pair;
  asm("cvt.rn." HALF "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ inline float2 unpack(Pair pair) {
  float2 values;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32." HALF " %0, low; cvt.f32." HALF " %1, high;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

// The moments of two channels: the sum and the sum of squares of the first, and those of the second.
__device__ inline void add_to_moments(float4& moments, Pair pair) {
  const float2 values = unpack(pair);
  moments.x += values.x, moments.y += values.x * values.x;
  moments.z += values.y, moments.w += values.y * values.y;
}

// Divides a number below 2**31 by one of the sizes that `divisor` gives.
#define DIVIDED(n, size) (int)((__umulhi(n, size##_factor) + (n)) >> size##_shift)

// The activations.
__device__ inline float identity(float x, float) { return x; }
__device__ inline float leaky(float x, float slope) { return x < 0 ? slope * x : x; }
__device__ inline float clip(float x, float most) { return x < 0 ? 0 : x > most ? most : x; }
__device__ inline float hardswish(float x, float) { return x * clip(x * (1 / 6.0f) + 0.5f, 1); }
__device__ inline float elu(float x, float slope) { return x < 0 ? slope * (__expf(x) - 1) : x; }

__device__ inline float tanh_of(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float tanh_gated(float x, float inner) { return x / 2 * tanh_of(inner) + x / 2; }
// A `Curve` of linear/layer.py. Its polynomial is held from a square of 50 on, since it would turn.
__device__ inline float smooth(float x, float first, float third, float fifth) {
  const float square = fminf(x * x, 50);
  return tanh_gated(x, x * (first + square * (third + square * fifth)));
}
__device__ inline float gelu(float x, float) { return smooth(x, 0.797507884f, 0.0370056460f, -0.000351516788f); }
__device__ inline float silu(float x, float) { return tanh_gated(x, x / 2); }

__device__ inline void prefetch(const float* line) { asm volatile("prefetch.global.L1 [%0];" ::"l"(line)); }

// From Hopper on, a kernel is launched while the one before it still runs. It must call this before it touches any
// global memory but its weights.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  // The assembler would move a load of read-only data above the wait, but not above an exit that it cannot rule out.
  unsigned long long now;
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u64 %0, %clock64;" : "=l"(now)::"memory");
  if (now == ~0ull) asm volatile("exit;");
#endif
}
