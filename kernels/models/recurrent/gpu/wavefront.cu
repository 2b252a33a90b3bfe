// The throughput path for wide layers on Hopper, whose weights no one block could read quickly enough.
//
// Level 0 scales the inputs, and level n is layer n - 1. Each launch takes every level one step on, a step
// behind the level below. A block makes BLOCK_UNITS units for ROWS runs, with warp-group matrix products.
// Operands lie in memory as those read them, 16 bytes of each row in turn, so plain bulk copies fetch them.
// In FP32 there are two PARTS of each such piece: the heads of its values, then their tails.

constexpr int PIECE_PAIRS = 16 / sizeof(Pair), BLOCK_GROUPS = BLOCK_UNITS / GROUP_UNITS;
constexpr int COLUMNS = GATES * BLOCK_UNITS, UNIT_BLOCKS = (UNITS + BLOCK_UNITS - 1) / BLOCK_UNITS;
constexpr int OPERAND_BYTES = PARTS * ROWS * CHUNK_BYTES, WEIGHT_BYTES = PARTS * COLUMNS * CHUNK_BYTES;
constexpr int INPUT_CHUNKS = INPUT_WIDTH * ELEMENT_BYTES / CHUNK_BYTES, UNIT_CHUNKS = UNITS * ELEMENT_BYTES / CHUNK_BYTES;

using Operands = Pair[WIDEST / 2 / PIECE_PAIRS][PARTS][ROWS][PIECE_PAIRS];
struct Tile {
  Operands outputs[LAYERS + 1][2];  // of even and odd steps
  float2 cells[LAYERS][GROUPS][2][THREADS];
};

// A thread has two neighbouring units of each group, in two rows.
__device__ int own_row(int half) { return threadIdx.x / 32 * 16 + half * 8 + threadIdx.x % 32 / 4; }
__device__ int own_unit(int group) { return group * GROUP_UNITS + threadIdx.x % 4 * 2; }

__device__ void put(Operands &operands, int half, int unit, float2 values) {
  const auto place = [&](int part) { return &operands[unit / 2 / PIECE_PAIRS][part][own_row(half)][unit / 2 % PIECE_PAIRS]; };
#if defined(FP32)
  const float2 heads = {head_of(values.x), head_of(values.y)};
  *place(0) = heads, *place(1) = {values.x - heads.x, values.y - heads.y};
#else
  *place(0) = to_pair(values);
#endif
}

__device__ void scale_inputs(const Model &model, const Buffers &buffers, Tile &tile, const Run &run, int half, int step) {
  constexpr int TURNS = (INPUT_WIDTH / GROUP_UNITS + UNIT_BLOCKS - 1) / UNIT_BLOCKS;
  const float *row = input_row(buffers, run, step);
  const auto input = [&](int column) {
    column = min(column, INPUTS - 1);  // padding meets weights of zero
    return scaled(__ldg(row + column), model.scalings[column], INPUT_MAX);
  };
#pragma unroll 8
  for (int turn = 0; turn < TURNS; turn++) {
    const int column = own_unit(blockIdx.x * TURNS + turn);
    const float2 values = {input(column), input(column + 1)};
    if (column < INPUT_WIDTH) put(tile.outputs[0][step & 1], half, column, values);
  }
}

__device__ void load_state(const Buffers &buffers, Tile &tile, const Run &run, int half, int layer) {
  for (int group = blockIdx.x; group < GROUPS; group += UNIT_BLOCKS) {
    put(tile.outputs[layer + 1][1], half, own_unit(group), initial_pair(buffers, run, layer, false, own_unit(group)));
    tile.cells[layer][group][half][threadIdx.x] = initial_pair(buffers, run, layer, true, own_unit(group));
  }
}

// Brings a block's operands and weights into shared memory, a chunk to a stage.
struct Feed {
  const char *below, *before, *weights;
  int below_chunks, chunks;

  __device__ static unsigned stage(int chunk) {
    return __cvta_generic_to_shared(dynamic_memory) + chunk % STAGES * (OPERAND_BYTES + WEIGHT_BYTES);
  }
  __device__ static unsigned barrier(int chunk) {
    __shared__ unsigned long long barriers[STAGES];
    return __cvta_generic_to_shared(barriers + chunk % STAGES);
  }
  __device__ static void copy(unsigned target, const char *source, int bytes, int chunk) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
                 "l"(source), "r"(bytes), "r"(barrier(chunk)) : "memory");
  }
  __device__ void start() const {
    if (threadIdx.x == 0) {
      for (int chunk = 0; chunk < STAGES; chunk++)
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier(chunk)) : "memory");
      asm volatile("fence.proxy.async;" ::: "memory");
      for (int chunk = 0; chunk < STAGES; chunk++) request(chunk);
    }
    __syncthreads();
  }
  __device__ void request(int chunk) const {
    if (chunk >= chunks) return;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(chunk)),
                 "r"(OPERAND_BYTES + WEIGHT_BYTES) : "memory");
    const char *operands = chunk < below_chunks ? below : before - below_chunks * OPERAND_BYTES;
    copy(stage(chunk), operands + chunk * OPERAND_BYTES, OPERAND_BYTES, chunk);
    copy(stage(chunk) + OPERAND_BYTES, weights + chunk * WEIGHT_BYTES, WEIGHT_BYTES, chunk);
  }
  __device__ void await(int chunk) const {
    asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
                     barrier(chunk)), "r"(chunk / STAGES % 2) : "memory");
  }
};

// The descriptor of an unswizzled matrix, so many bytes into its rows: an address, then the bytes to the next
// piece and to the eighth row.
template <int MATRIX_ROWS>
__device__ unsigned long long describe(unsigned matrix, int bytes, int part = 0) {
  const unsigned address = matrix + (bytes * PARTS + part * 16) * MATRIX_ROWS;
  return address % (1 << 18) / 16 | PARTS * MATRIX_ROWS << 16 | 8ull << 32;
}

// Call when the products of the chunk before this one are done.
__device__ void refill(const Feed &feed, int chunk) {
  __syncthreads();
  if (threadIdx.x == 0 && chunk > 0) feed.request(chunk - 1 + STAGES);
}

#if defined(FP32)

// Tensor cores round towards zero, which would add up over a long sum. So they sum one chunk at a time, the
// small products first, for as many groups as there are spare registers.
__device__ void multiply(float2 (&totals)[BLOCK_GROUPS][2][GATES], const Feed &feed) {
  constexpr int HEADS = 0, TAILS = 1;
  float2 sums[PRODUCT_GROUPS][2][GATES] = {};
  for (int chunk = 0; chunk < feed.chunks; chunk++) {
    feed.await(chunk);
#pragma unroll
    for (int first = 0; first < BLOCK_GROUPS; first += PRODUCT_GROUPS) {
      if (first > 0 && blockIdx.x * BLOCK_GROUPS + first >= GROUPS) break;
      const unsigned operands = feed.stage(chunk) + threadIdx.x / 128 * 64 * 16;
      const unsigned weights = feed.stage(chunk) + OPERAND_BYTES + first * GATES * GROUP_UNITS * 16;
      asm volatile("wgmma.fence.sync.aligned;" : SUMS::"memory");
#pragma unroll
      for (int bytes = 0; bytes < CHUNK_BYTES; bytes += 32) {
        ADD_PRODUCT(describe<ROWS>(operands, bytes, TAILS), describe<COLUMNS>(weights, bytes, HEADS), bytes > 0);
        ADD_PRODUCT(describe<ROWS>(operands, bytes, HEADS), describe<COLUMNS>(weights, bytes, TAILS), true);
      }
#pragma unroll
      for (int bytes = 0; bytes < CHUNK_BYTES; bytes += 32)
        ADD_PRODUCT(describe<ROWS>(operands, bytes, HEADS), describe<COLUMNS>(weights, bytes, HEADS), true);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      if (first == 0) refill(feed, chunk);
      asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory");
#pragma unroll
      for (int index = 0; index < PRODUCT_GROUPS * 2 * GATES; index++) {
        const int group = index / (2 * GATES), half = index / GATES % 2, gate = index % GATES;
        float2 &total = totals[first + group][half][gate];
        total = {total.x + sums[group][half][gate].x, total.y + sums[group][half][gate].y};
      }
    }
  }
}

#else

__device__ void multiply(float2 (&sums)[BLOCK_GROUPS][2][GATES], const Feed &feed) {
  for (int chunk = 0; chunk < feed.chunks; chunk++) {
    const unsigned operands = feed.stage(chunk) + threadIdx.x / 128 * 64 * 16, weights = feed.stage(chunk) + OPERAND_BYTES;
    feed.await(chunk);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int bytes = 0; bytes < CHUNK_BYTES; bytes += 32)
      ADD_PRODUCT(describe<ROWS>(operands, bytes), describe<COLUMNS>(weights, bytes), true);
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
    refill(feed, chunk);
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory");
}

#endif

// The grid is blocks of units, by tiles of runs, by levels.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    advance(const Model model, const Buffers buffers, const Run *runs, int run_count, int launch) {
  const int layer = int(blockIdx.z) - 1, step = launch - int(blockIdx.z);
  runs += blockIdx.y * ROWS, run_count -= blockIdx.y * ROWS;
  if (step < -1 || step >= runs[0].steps) return;
  Tile &tile = ((Tile *)buffers.scratch)[blockIdx.y];
  if (layer < 0 || step < 0) {
    for (int half = 0; half < 2 && own_row(half) < run_count; half++) {
      const Run run = runs[own_row(half)];
      if (step < 0) load_state(buffers, tile, run, half, layer);
      else if (step < run.steps) scale_inputs(model, buffers, tile, run, half, step);
    }
    return;
  }

  const int below_chunks = layer ? UNIT_CHUNKS : INPUT_CHUNKS, chunks = below_chunks + UNIT_CHUNKS;
  const size_t earlier_chunks = (layer ? INPUT_CHUNKS + (2 * layer - 1) * UNIT_CHUNKS : 0) * UNIT_BLOCKS + blockIdx.x * chunks;
  const Feed feed = {(const char *)tile.outputs[layer][step & 1], (const char *)tile.outputs[layer + 1][~step & 1],
                     (const char *)model.weights + earlier_chunks * WEIGHT_BYTES, below_chunks, chunks};
  feed.start();

  float2 sums[BLOCK_GROUPS][2][GATES], cells[BLOCK_GROUPS][2];
  bool ends = false;
#pragma unroll
  for (int turn = 0; turn < BLOCK_GROUPS; turn++) {
    const int group = min(blockIdx.x * BLOCK_GROUPS + turn, GROUPS - 1);
#pragma unroll
    for (int gate = 0; gate < GATES; gate++)
      sums[turn][0][gate] = sums[turn][1][gate] =
          __ldg((const float2 *)(model.bias + (layer * GATES + gate) * UNITS + own_unit(group)));
#pragma unroll
    for (int half = 0; half < 2; half++) cells[turn][half] = tile.cells[layer][group][half][threadIdx.x];
  }
  for (int half = 0; half < 2 && own_row(half) < run_count; half++)
    ends |= step >= min(runs[own_row(half)].scored_from, runs[own_row(half)].steps - 1);
  multiply(sums, feed);
#pragma unroll
  for (int turn = 0; turn < BLOCK_GROUPS; turn++) {
    const int group = blockIdx.x * BLOCK_GROUPS + turn;
    if (group >= GROUPS) break;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float2 outputs = step_pair(layer, cells[turn][half], sums[turn][half]);
      put(tile.outputs[layer + 1][step & 1], half, own_unit(group), outputs);
      tile.cells[layer][group][half][threadIdx.x] = cells[turn][half];
      if (ends && own_row(half) < run_count)
        keep_results(buffers, runs[own_row(half)], layer, step, own_unit(group), outputs, cells[turn][half]);
    }
  }
}
