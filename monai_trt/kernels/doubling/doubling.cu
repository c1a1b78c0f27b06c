// Doubles the last AXES sizes, by linear interpolation or with NEAREST by repetition, and adds an image.
// A thread takes 8 channels of a cell: the results that lie between the same neighbouring voxels of the source.

extern "C" __global__ void __launch_bounds__(THREADS)
    doubling(const uint4* __restrict__ source, const uint4* __restrict__ addend, uint4* __restrict__ result,
             const void* no_weights, const Sizes n) {
  await_previous_kernel();
  constexpr int CORNERS = 1 << AXES;
  const int all[] = {n.cells_z - 1, n.cells_y - 1, n.cells_x - 1}, *sizes = all + 3 - AXES;
  const long long index = (long long)blockIdx.x * THREADS + threadIdx.x;
  if (index >= (long long)n.cells * CHUNKS) return;
  const int chunk = index % CHUNKS;
  const int own = index / CHUNKS, row = DIVIDED(own, n.cells_x), plane = DIVIDED(row, n.cells_y);
  const int place[] = {plane, row - plane * n.cells_y, own - row * n.cells_x}, *cell = place + 3 - AXES;

  const long long first = (long long)blockIdx.z * n.voxels;
  uint4 values[CORNERS], added[CORNERS];
  long long places[CORNERS];  // in the result, or -1 beyond its edge
#pragma unroll
  for (int corner = 0; corner < CORNERS; corner++) {
    unsigned from = AXES == 1 ? row : 0, to = from;
    bool exists = true;
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
      const int side = corner >> axis & 1, at = 2 * cell[axis] - 1 + side;
      from = from * sizes[axis] + min(max(cell[axis] - 1 + side, 0), sizes[axis] - 1);
      to = to * 2 * sizes[axis] + at;
      exists &= at >= 0 && at < 2 * sizes[axis];
    }
    values[corner] = source[(first + from) * CHUNKS + chunk];
    places[corner] = exists ? (first * CORNERS + to) * CHUNKS + chunk : -1;
    added[corner] = ADDS && exists ? addend[places[corner]] : uint4{};
  }

#pragma unroll
  for (int pair = 0; pair < 4; pair++) {
    float2 x[CORNERS];
#pragma unroll
    for (int corner = 0; corner < CORNERS; corner++) x[corner] = unpack(((Pair*)&values[corner])[pair]);
#pragma unroll
    for (int step = 0; step < (NEAREST ? 0 : AXES * CORNERS); step++) {
      const int low = step % CORNERS, high = low | 1 << step / CORNERS;
      if (low == high) continue;
      const float2 a = x[low], b = x[high];
      x[low] = {0.75f * a.x + 0.25f * b.x, 0.75f * a.y + 0.25f * b.y};
      x[high] = {0.25f * a.x + 0.75f * b.x, 0.25f * a.y + 0.75f * b.y};
    }
#pragma unroll
    for (int corner = 0; corner < CORNERS; corner++) {
      const float2 other = unpack(((Pair*)&added[corner])[pair]);
      ((Pair*)&values[corner])[pair] = pack(x[corner].x + other.x, x[corner].y + other.y);
    }
  }
#pragma unroll
  for (int corner = 0; corner < CORNERS; corner++)
    if (places[corner] >= 0) result[places[corner]] = values[corner];
}
