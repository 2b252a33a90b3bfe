// The latency path: one kernel that stays on the GPU and is asked through mapped memory.
//
// The first SCORERS blocks hold the input weights on chip, and make only the last step of the window
// that closes. Once they have answered, the other HELPERS blocks move every open window on by that
// step, and work out the recurrent terms that the next answer will need. All those windows have the same
// inputs, so the scorers hand on the inputs' part of the first layer's sums.
//
// Values travel in 8-byte words, each with a tag: the request's serial number and its symbol. A reader
// polls the words themselves, so there is no separate flag to wait for, and no fence. A request's value may
// be a REFERENCE to inputs that feature kernels have left on the device.

using Word = unsigned long long;

struct Links {
  volatile Word *request;  // [INPUTS], in host memory
  volatile Word *answer;   // [OUTPUTS], in host memory
  volatile Word *status;   // in host memory: the last request prepared for, and the one stopped at
  volatile Word *relay;    // [INPUTS]: the request again, for the other scorers
  volatile Word *sums;     // [GATES][UNITS]: the inputs' part, for the helpers
  volatile Word *outputs;  // [LAYERS][UNITS]
  const float4 *input_weights;     // [SCORERS][QUADS][THREADS], each of one input's four gates
  const float *recurrent_weights;  // [LAYERS][UNITS][GATES * UNITS]
  float *terms;                    // [symbols][LAYERS][GATES + 1][UNITS]: recurrent sums, then the cell
  int *positions;                  // [symbols]: the state in which the next step opens a window
  unsigned *barrier;
  const float *inputs;  // [references][INPUTS]
};

constexpr int SYMBOL_BITS = 8, UNITS_EACH = THREADS / LANES;
constexpr int FIRST_QUADS = INPUT_WIDTH / LANES, UPPER_QUADS = UNITS / LANES;
constexpr long long LOST_CYCLES = 60'000'000'000;  // a block that waits so long for another traps, not hangs

__shared__ float request_values[INPUTS], operands[2][SEQUENCE_PAIRS * 2];
__shared__ unsigned request_tag;

__device__ unsigned tag_of(Word serial, unsigned symbol) { return unsigned(serial) << SYMBOL_BITS | symbol; }

__device__ Word word_of(unsigned tag, float value) { return Word(tag) << 32 | __float_as_uint(value); }

template <int COUNT>
__device__ void send(volatile Word *words, const float *values, unsigned tag) {
  for (int index = threadIdx.x; index < COUNT; index += THREADS) words[index] = word_of(tag, values[index]);
}

// The whole block waits for COUNT words of this serial number, and hands each to `take`. False on time-out.
template <int COUNT, class Take>
__device__ bool receive(const volatile Word *words, Word serial, long long cycles, Take take, unsigned *tag = nullptr) {
  constexpr int TURNS = (COUNT + THREADS - 1) / THREADS;
  bool complete = true;
  if (threadIdx.x < COUNT) {
    const long long start = clock64();
    Word seen[TURNS];
    do {
      complete = true;
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++) seen[turn] = words[min(turn * THREADS + threadIdx.x, COUNT - 1)];
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++) complete &= (unsigned(seen[turn] >> 32) ^ tag_of(serial, 0)) <= STOP;
    } while (!complete && clock64() - start < cycles);
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
      if (turn * THREADS + threadIdx.x < COUNT) take(turn * THREADS + threadIdx.x, __uint_as_float(seen[turn]));
    if (tag && threadIdx.x == 0) *tag = seen[0] >> 32;
  }
  return __syncthreads_and(complete);
}

// A thread's weights: as many as fit in registers, then shared memory, and the rest left in the cache.
struct OwnWeights {
  float4 in_registers[REGISTER_QUADS];
  const float4 *all;

  __device__ OwnWeights(const Links &links) : all(links.input_weights + blockIdx.x * QUADS * THREADS + threadIdx.x) {
#pragma unroll
    for (int quad = 0; quad < REGISTER_QUADS; quad++) in_registers[quad] = __ldcv(all + quad * THREADS);
    for (int quad = 0; quad < SHARED_QUADS; quad++) in_shared(quad) = all[(REGISTER_QUADS + quad) * THREADS];
  }
  __device__ float4 &in_shared(int quad) const { return ((float4 *)dynamic_memory)[quad * THREADS + threadIdx.x]; }
  __device__ float4 operator[](int quad) const {
    if (quad < REGISTER_QUADS) return in_registers[quad];
    return quad < REGISTER_QUADS + SHARED_QUADS ? in_shared(quad - REGISTER_QUADS) : __ldg(all + quad * THREADS);
  }
};

// LANES threads share a unit.
__device__ int own_unit() { return blockIdx.x * UNITS_EACH + threadIdx.x / LANES; }

// What the helpers prepared for a unit. It is all asked for at once, so that only the first layer can wait for it.
struct OwnTerms {
  float sums[LAYERS] = {}, cells[LAYERS] = {};  // the first GATES lanes each have one gate's sum

  __device__ OwnTerms(const Links &links, unsigned symbol) {
    if (own_unit() >= UNITS || threadIdx.x % LANES >= GATES) return;
#pragma unroll
    for (int layer = 0; layer < LAYERS; layer++) {
      const float *terms = links.terms + (symbol * LAYERS + layer) * (GATES + 1) * UNITS + own_unit();
      sums[layer] = __ldcg(terms + threadIdx.x % LANES * UNITS), cells[layer] = __ldcg(terms + GATES * UNITS);
    }
  }
};

// Each layer is its own instance, so that registers are named at compile time.
// The first GATES lanes each get back the part of one gate's sum that comes from the layer's inputs.
template <int LAYER>
__device__ float last_step(const Links &links, const OwnWeights &weights, const OwnTerms &terms, Word serial,
                           unsigned symbol) {
  constexpr int FIRST = LAYER ? FIRST_QUADS + (LAYER - 1) * UPPER_QUADS : 0;
  constexpr bool IS_TOP = LAYER == LAYERS - 1;
  const int unit = own_unit(), lane = threadIdx.x % LANES;
  const bool owns_unit = lane == 0 && unit < UNITS;
  float sums[GATES] = {};
#pragma unroll
  for (int quad = 0; quad < (LAYER ? UPPER_QUADS : FIRST_QUADS); quad++) {
    const float operand = operands[LAYER % 2][quad * LANES + lane];
    const float4 four = weights[FIRST + quad];
    sums[0] = fmaf(operand, four.x, sums[0]), sums[1] = fmaf(operand, four.y, sums[1]);
    sums[2] = fmaf(operand, four.z, sums[2]), sums[3] = fmaf(operand, four.w, sums[3]);
  }
  float of_inputs = 0;
#pragma unroll
  for (int gate = 0; gate < GATES; gate++) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) sums[gate] += __shfl_xor_sync(~0u, sums[gate], distance);
    if (lane == gate) of_inputs = sums[gate];
  }
#pragma unroll
  for (int gate = 0; gate < GATES; gate++) sums[gate] = __shfl_sync(~0u, of_inputs + terms.sums[LAYER], gate, LANES);
  float cell = terms.cells[LAYER];
  const float output = step_unit<true>(LAYER, cell, sums[0], sums[1], sums[2], sums[3]);

  const auto take = [](int index, float value) {
    if (!IS_TOP) operands[(LAYER + 1) % 2][index] = value;
    if (IS_TOP && index < TOP_UNITS) head_vector[index] = value;
  };
  if constexpr (SCORERS == 1) {
    if (owns_unit) take(unit, output);
    __syncthreads();
  } else {
    volatile Word *words = links.outputs + LAYER * UNITS;
    if (owns_unit) words[unit] = word_of(tag_of(serial, symbol), output);
    if (IS_TOP && blockIdx.x > 0) return of_inputs;
    if (!receive<UNITS>(words, serial, LOST_CYCLES, take)) __trap();
  }
  if constexpr (!IS_TOP) last_step<LAYER + 1>(links, weights, terms, serial, symbol);
  return of_inputs;
}

__device__ void answer_requests(const Model &model, const Links &links, Word serial, long long idle_cycles) {
  __shared__ Scaling scalings[INPUTS];
  const OwnWeights weights(links);
  const bool leads = blockIdx.x == 0;
  for (int index = threadIdx.x; index < SEQUENCE_PAIRS * 2; index += THREADS) {
    operands[0][index] = 0;
    if (index < INPUTS) scalings[index] = model.scalings[index];
  }
  const auto take = [&](int index, float value) {
    const unsigned reference = __float_as_uint(value) - REFERENCE;
    if (reference < REFERENCES) value = __ldcg(links.inputs + reference * INPUTS + index);
    request_values[index] = value;
    operands[0][index] = scaled(value, scalings[index], 1e30f);
  };
  for (;; serial++) {
    __syncthreads();
    const bool arrived =
        receive<INPUTS>(leads ? links.request : links.relay, serial, leads ? idle_cycles : LOST_CYCLES, take, &request_tag);
    if (!arrived && !leads) __trap();
    const unsigned symbol = arrived ? request_tag & STOP : STOP, tag = tag_of(serial, symbol);
    if (leads && SCORERS > 1) send<INPUTS>(links.relay, request_values, tag);
    float of_inputs = 0;
    if (symbol != STOP) {
      of_inputs = last_step<0>(links, weights, OwnTerms(links, symbol), serial, symbol);
      if (leads) send<OUTPUTS>(links.answer, run_head(model.head), tag);
    }
    if (const int gate = threadIdx.x % LANES; gate < GATES && own_unit() < UNITS)
      links.sums[gate * UNITS + own_unit()] = word_of(tag, of_inputs);
    if (symbol == STOP) break;
  }
  if (leads && threadIdx.x == 0) links.status[1] = serial;
}

// `expected` counts the arrivals so far; the counter itself is zeroed before each launch.
__device__ void meet_helpers(const Links &links, unsigned &expected) {
  expected += HELPERS;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    atomicAdd(links.barrier, 1);
    for (const long long start = clock64(); int(*(volatile unsigned *)links.barrier - expected) < 0;)
      if (clock64() - start > LOST_CYCLES) __trap();
    __threadfence();
  }
  __syncthreads();
}

// Works out `terms` from the window that will close at this position.
__device__ void prepare(const Model &model, const Buffers &buffers, const Links &links, int symbol, int position) {
  constexpr bool FROM_ZERO = WINDOW == 1 && !CARRIED;
  const float *state = buffers.states + size_t(symbol * WINDOW + (position + 1) % WINDOW) * LAYERS * 2 * UNITS;
  float *outputs = (float *)dynamic_memory;
  __syncthreads();
  for (int index = threadIdx.x; index < LAYERS * UNITS; index += THREADS)
    outputs[index] = FROM_ZERO ? 0 : __ldcg(state + index / UNITS * 2 * UNITS + index % UNITS);
  __syncthreads();
  // Warps are dealt out in turn, so that every helper fetches its share of the weights.
  const int first = (threadIdx.x / 32 * HELPERS + blockIdx.x - SCORERS) * 32 + threadIdx.x % 32;
  for (int index = first; index < LAYERS * GATES * UNITS; index += HELPERS * THREADS) {
    const int layer = index / (GATES * UNITS), column = index % (GATES * UNITS);
    const float *weights = links.recurrent_weights + size_t(layer) * UNITS * GATES * UNITS + column;
    const float cell = FROM_ZERO ? 0 : __ldcg(state + (layer * 2 + !is_gru(layer)) * UNITS + column % UNITS);
    float sum = model.bias[index];
#pragma unroll 96
    for (int unit = 0; unit < UNITS; unit++)
      sum = fmaf(outputs[layer * UNITS + unit], load_weights(weights + unit * GATES * UNITS), sum);
    float *terms = links.terms + (symbol * LAYERS + layer) * (GATES + 1) * UNITS;
    terms[column] = sum;
    if (column < UNITS) terms[GATES * UNITS + column] = cell;
  }
}

// With a TEAM of more than one, every helper has exactly one tile, so they all meet equally often.
__device__ void advance_windows(const Model &model, const Buffers &buffers, const Links &links, const float *first_sums,
                                int symbol, int position, unsigned &arrivals) {
  const auto meet = [&] { TEAM > 1 ? meet_helpers(links, arrivals) : __syncthreads(); };
  for (int first = (blockIdx.x - SCORERS) / TEAM * ROWS; first < WINDOW; first += HELPERS / TEAM * ROWS) {
    if (threadIdx.x < ROWS) {
      const int window = first + threadIdx.x;
      Run run = NO_RUN;
      if (window < WINDOW) {
        run.steps = run.scored_from = 1, run.offset = window, run.store = symbol * WINDOW + window;
        run.load = window == position && !CARRIED ? NOWHERE : run.store;
      }
      tile[threadIdx.x] = run;
    }
    run_layers<0>(model, buffers, first_sums, meet);
  }
}

__device__ void help(const Model &model, const Buffers &buffers, const Links &links, Word serial, int symbols) {
  __shared__ int positions[NUDGE];
  float *first_sums = (float *)(dynamic_memory + OPERAND_BYTES);
  const bool reports = blockIdx.x == SCORERS && threadIdx.x == 0;
  unsigned arrivals = 0;
  for (int symbol = threadIdx.x; symbol < symbols; symbol += THREADS) positions[symbol] = __ldcg(links.positions + symbol);
  __syncthreads();
  for (int symbol = 0; symbol < symbols; symbol++) prepare(model, buffers, links, symbol, positions[symbol]);
  for (;; serial++) {
    meet_helpers(links, arrivals);
    if (reports) links.status[0] = serial - 1;
    const auto take = [&](int index, float value) { first_sums[index] = value + __ldg(model.bias + index); };
    if (!receive<GATES * UNITS>(links.sums, serial, LOST_CYCLES, take, &request_tag)) __trap();
    const int symbol = request_tag & STOP;
    if (symbol == STOP) return;
    if (symbol == NUDGE) continue;
    const int position = positions[symbol], next = (position + 1) % WINDOW;
    advance_windows(model, buffers, links, first_sums, symbol, position, arrivals);
    meet_helpers(links, arrivals);
    if (threadIdx.x == 0) positions[symbol] = next;
    if (reports) links.positions[symbol] = next;
    prepare(model, buffers, links, symbol, next);
  }
}

// Serves requests from number `serial` on, until one says STOP or none comes for `idle_cycles`.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    serve(const Model model, const Buffers buffers, const Links links, Word serial, long long idle_cycles, int symbols) {
  if (blockIdx.x < SCORERS)
    answer_requests(model, links, serial, idle_cycles);
  else
    help(model, buffers, links, serial, symbols);
}
