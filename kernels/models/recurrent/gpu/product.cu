// The matrix product of `tile.cu`.
//
// A warp computes the four gates of a group of 8 units, for all ROWS rows of a tile. Lane l holds
// units 2 * (l % 4) and the next, in row l / 4 of each band of 8 rows. That is how tensor cores
// deal out their results; plain multiply-adds follow suit, so that everything else is shared.

constexpr int BAND_ROWS = 8, BANDS = ROWS / BAND_ROWS;
using Sums = float2[BANDS][GATES];

#if !TENSOR_CORES

constexpr int CHUNK_BYTES = 16, FRAGMENT_PIECES = 8, PIECE_LANES = 4;

// Adds CHUNK_BYTES of each row, times a fragment of weights.
template <int PITCH>
__device__ void multiply_chunk(Sums &sums, const char *chunk, const float4 (&fragment)[FRAGMENT_PIECES]) {
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    const float4 four = *(const float4 *)(chunk + (band * BAND_ROWS + threadIdx.x % 32 / 4) * PITCH);
    const float operands[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int piece = 0; piece < FRAGMENT_PIECES; piece++) {
      const float operand = operands[piece / 2];
      const float4 weights = fragment[piece];
      float2 &even = sums[band][piece % 2 * 2], &odd = sums[band][piece % 2 * 2 + 1];
      even = {fmaf(operand, weights.x, even.x), fmaf(operand, weights.y, even.y)};
      odd = {fmaf(operand, weights.z, odd.x), fmaf(operand, weights.w, odd.y)};
    }
  }
}

#else

constexpr int CHUNK_BYTES = 32, FRAGMENT_PIECES = 2, PIECE_LANES = 32;

__device__ void add_on_tensor_core(float2 &upper, float2 &lower, const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8" DEPTH ".row.col.f32." ELEMENT "." ELEMENT ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#if defined(FP32)

template <int COUNT>
struct Split {
  unsigned head[COUNT], tail[COUNT];

  __device__ Split(const unsigned (&bits)[COUNT]) {
#pragma unroll
    for (int index = 0; index < COUNT; index++) {
      head[index] = __float_as_uint(head_of(__uint_as_float(bits[index])));
      tail[index] = __float_as_uint(__uint_as_float(bits[index]) - __uint_as_float(head[index]));
    }
  }
};

// The product of the tails is too small to matter. Tensor cores round towards zero, which would add up
// over a long sum, so they start from nothing each time.
__device__ void add_product(float2 &upper, float2 &lower, const Split<4> a, const Split<2> b) {
  float2 to_upper = {0, 0}, to_lower = {0, 0};
  add_on_tensor_core(to_upper, to_lower, a.tail, b.head);
  add_on_tensor_core(to_upper, to_lower, a.head, b.tail);
  add_on_tensor_core(to_upper, to_lower, a.head, b.head);
  upper = {upper.x + to_upper.x, upper.y + to_upper.y}, lower = {lower.x + to_lower.x, lower.y + to_lower.y};
}

#else
#define add_product add_on_tensor_core
#endif

template <int PITCH>
__device__ void multiply_chunk(Sums &sums, const char *chunk, const float4 (&fragment)[FRAGMENT_PIECES]) {
  const int lane = threadIdx.x % 32;
  const unsigned address = __cvta_generic_to_shared(chunk + lane % 16 * PITCH + lane / 16 * 16);
#pragma unroll
  for (int band = 0; band < BANDS; band += 2) {
    unsigned a[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(address + band * BAND_ROWS * PITCH));
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) {
      const float4 piece = fragment[gate / 2];
      const unsigned b[] = {__float_as_uint(gate % 2 ? piece.z : piece.x), __float_as_uint(gate % 2 ? piece.w : piece.y)};
      add_product(sums[band][gate], sums[band + 1][gate], a, b);
    }
  }
}

#endif

constexpr int FRAGMENT_SIZE = FRAGMENT_PIECES * PIECE_LANES;

// Weights that the cache cannot keep anyway must not push everything else out of it.
template <class Weights>
__device__ Weights load_weights(const Weights *weights) {
  return STREAMS_WEIGHTS ? __ldcs(weights) : __ldg(weights);
}

// sums += operands @ weights. Weights go from the cache straight to registers, AHEAD chunks early.
template <int CHUNKS, int PITCH>
__device__ void multiply(Sums &sums, const char *operands, const float4 *__restrict__ weights) {
  constexpr int SLOTS = AHEAD < CHUNKS ? AHEAD : CHUNKS;
  float4 fragments[SLOTS][FRAGMENT_PIECES];
  weights += threadIdx.x % PIECE_LANES;
  const auto fetch = [&](int slot, int chunk) {
#pragma unroll
    for (int piece = 0; piece < FRAGMENT_PIECES; piece++)
      fragments[slot][piece] = load_weights(weights + chunk * FRAGMENT_SIZE + piece * PIECE_LANES);
  };
#pragma unroll
  for (int slot = 0; slot < SLOTS; slot++) fetch(slot, slot);
  int chunk = 0;
#pragma unroll 1
  for (; chunk + 2 * SLOTS <= CHUNKS; chunk += SLOTS) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
      multiply_chunk<PITCH>(sums, operands + (chunk + slot) * CHUNK_BYTES, fragments[slot]);
      fetch(slot, chunk + slot + SLOTS);
    }
  }
#pragma unroll
  for (int rest = 0; rest < SLOTS + CHUNKS % SLOTS; rest++) {
    multiply_chunk<PITCH>(sums, operands + (chunk + rest) * CHUNK_BYTES, fragments[rest % SLOTS]);
    if (rest < CHUNKS % SLOTS) fetch(rest, chunk + rest + SLOTS);
  }
}
