// One block takes a tile of ROWS runs through every step of every layer, a layer at a time.
//
// `scratch` has a row for each step of each run. It starts as the scaled inputs, and each layer
// overwrites it with its outputs. So only one layer's weights are in use, and they stay in cache.
//
// A TEAM of neighbouring blocks may share a tile's units. `meet` must then wait for them all.

constexpr int GROUPS_EACH = (GROUPS + WARPS * TEAM - 1) / (WARPS * TEAM);
constexpr int SEQUENCE_PAIRS = WIDEST / 2;

__shared__ Run tile[ROWS];

__device__ Pair *sequence_row(const Buffers &buffers, const Run &run, int step) {
  return (Pair *)buffers.scratch + size_t(run.offset + step) * SEQUENCE_PAIRS;
}

__device__ void gather_inputs(const Model &model, const Buffers &buffers) {
  constexpr int STEPS_AT_ONCE = 8;  // enough loads in flight to hide their latency
  for (int index = threadIdx.x; index < ROWS * INPUT_WIDTH / 2; index += THREADS) {
    const Run run = tile[index / (INPUT_WIDTH / 2)];
    const int pair = index % (INPUT_WIDTH / 2);
    // Columns of padding repeat the last input, and meet weights of zero.
    const int left = min(2 * pair, INPUTS - 1), right = min(2 * pair + 1, INPUTS - 1);
    const Scaling of_left = model.scalings[left], of_right = model.scalings[right];
    for (int first = 0; first < run.steps; first += STEPS_AT_ONCE) {
      float2 values[STEPS_AT_ONCE];
#pragma unroll
      for (int ahead = 0; ahead < STEPS_AT_ONCE; ahead++) {
        const float *row = input_row(buffers, run, min(first + ahead, run.steps - 1));
        values[ahead] = {row[left], row[right]};
      }
#pragma unroll
      for (int ahead = 0; ahead < STEPS_AT_ONCE; ahead++)
        if (first + ahead < run.steps)
          sequence_row(buffers, run, first + ahead)[pair] =
              to_pair({scaled(values[ahead].x, of_left, INPUT_MAX), scaled(values[ahead].y, of_right, INPUT_MAX)});
    }
  }
}

// Starts to copy row `source_step` of each run that takes `step` into shared memory.
template <int WIDTH, int PITCH>
__device__ void start_copy(char *target, const Buffers &buffers, int step, int source_step) {
  constexpr int PIECES = WIDTH * ELEMENT_BYTES / 16;
  for (int index = threadIdx.x; index < ROWS * PIECES; index += THREADS) {
    const int row = index / PIECES, piece = index % PIECES;
    if (step >= tile[row].steps) continue;
    const float4 *from = (const float4 *)sequence_row(buffers, tile[row], source_step) + piece;
    float4 *to = (float4 *)(target + row * PITCH) + piece;
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from));
#else
    *to = __ldcg(from);
#endif
  }
}

// Lays each run's input and last output side by side in shared memory.
template <int WIDTH, int PITCH>
__device__ void stage_operands(const Buffers &buffers, int layer, int step) {
  char *outputs = dynamic_memory + WIDTH * ELEMENT_BYTES;
  if constexpr (WIDTH > 0) start_copy<WIDTH, PITCH>(dynamic_memory, buffers, step, step);
  if (step > 0) {
    start_copy<UNITS, PITCH>(outputs, buffers, step, step - 1);
  } else {
#pragma unroll 4
    for (int index = threadIdx.x; index < ROWS * UNITS / 2; index += THREADS) {
      const int row = index / (UNITS / 2), pair = index % (UNITS / 2);
      ((Pair *)(outputs + row * PITCH))[pair] = to_pair(initial_pair(buffers, tile[row], layer, false, 2 * pair));
    }
  }
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

__device__ void step_cells(const Sums &sums, float2 (&cells)[BANDS], const Buffers &buffers, int layer, int step,
                           int unit, bool may_end) {
  float2 outputs[BANDS];
  const Run *runs = tile + threadIdx.x % 32 / 4;
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    outputs[band] = step_pair(layer, cells[band], sums[band]);
    const Run &run = runs[band * BAND_ROWS];
    if (step < run.steps) sequence_row(buffers, run, step)[unit / 2] = to_pair(outputs[band]);
  }
  if (!may_end) return;
#pragma unroll
  for (int band = 0; band < BANDS; band++)
    keep_results(buffers, runs[band * BAND_ROWS], layer, step, unit, outputs[band], cells[band]);
}

// Returns the next layer's weights. With a WIDTH of 0, `biases` must include the inputs' part of the sums.
template <int WIDTH, class Meet>
__device__ const float4 *run_layer(const Buffers &buffers, int layer, const float4 *weights, const float *biases,
                                   Meet meet) {
  constexpr int CHUNKS = (WIDTH + UNITS) * ELEMENT_BYTES / CHUNK_BYTES;
  constexpr int PITCH = CHUNKS * CHUNK_BYTES + 16;  // the 16 spreads rows over the banks
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto group_of = [&](int turn) { return (turn * WARPS + warp) * TEAM + int(blockIdx.x % TEAM); };
  const auto unit_of = [&](int turn) { return group_of(turn) * GROUP_UNITS + lane % 4 * 2; };

  float2 cells[GROUPS_EACH][BANDS];
  int first_end = tile[0].steps;
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    const Run &run = tile[band * BAND_ROWS + lane / 4];
    first_end = min(first_end, min(run.scored_from, run.steps - 1));
    for (int turn = 0; turn < GROUPS_EACH && unit_of(turn) < UNITS; turn++)
      cells[turn][band] = initial_pair(buffers, run, layer, true, unit_of(turn));
  }
  for (int step = 0; step < tile[0].steps; step++) {
    stage_operands<WIDTH, PITCH>(buffers, layer, step);
    meet();
#pragma unroll 1
    for (int turn = 0; turn < GROUPS_EACH && group_of(turn) < GROUPS; turn++) {
      Sums sums;
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) {
        const float2 bias = *(const float2 *)(biases + gate * UNITS + unit_of(turn));
#pragma unroll
        for (int band = 0; band < BANDS; band++) sums[band][gate] = bias;
      }
      multiply<CHUNKS, PITCH>(sums, dynamic_memory, weights + group_of(turn) * CHUNKS * FRAGMENT_SIZE);
      step_cells(sums, cells[turn], buffers, layer, step, unit_of(turn), step >= first_end);
    }
    meet();
  }
  return weights + GROUPS * CHUNKS * FRAGMENT_SIZE;
}

// Makes the runs in `tile`, which come longest first. Unused rows hold NO_RUN.
template <int FIRST_WIDTH, class Meet>
__device__ void run_layers(const Model &model, const Buffers &buffers, const float *first_biases, Meet meet) {
  __syncthreads();
  const float4 *weights = run_layer<FIRST_WIDTH>(buffers, 0, model.weights, first_biases, meet);
#pragma unroll 1
  for (int layer = 1; layer < LAYERS; layer++)
    weights = run_layer<UNITS>(buffers, layer, weights, model.bias + layer * GATES * UNITS, meet);
}
