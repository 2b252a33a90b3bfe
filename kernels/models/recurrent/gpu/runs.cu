// What every kernel needs to make a run. `source.py` puts the model's constants before this file.

constexpr int GATES = 4, GROUP_UNITS = 8, GROUPS = UNITS / GROUP_UNITS, THREADS = WARPS * 32;
constexpr int WIDEST = INPUT_WIDTH > UNITS ? INPUT_WIDTH : UNITS;

struct __align__(16) Scaling {
  float centre, scale, least, greatest;
};

struct Model {
  const Scaling *scalings;
  const float4 *weights;
  const float *bias;  // [LAYERS][GATES][UNITS]
  const float *head;
};

struct Buffers {
  const float *values;
  float *history;
  float *states;  // [states][LAYERS][output, cell][UNITS]
  void *scratch;
  float *tops;  // the top layer's output for each scored arrival
};

extern __shared__ __align__(128) char dynamic_memory[];

__device__ float exact_sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
__device__ float exact_tanh(float x) { return fmaf(2.f, exact_sigmoid(2.f * x), -1.f); }

// A Pair is two neighbouring operands of a matrix product.
#if defined(FP32)
using Pair = float2;
// A float's first 11 bits, which TF32 holds. The rest is its tail.
__device__ float head_of(float value) { return __uint_as_float((__float_as_uint(value) + 0x1000) & 0xffffe000); }
__device__ Pair to_pair(float2 values) { return values; }
__device__ float gate_sigmoid(float x) { return exact_sigmoid(x); }
__device__ float gate_tanh(float x) { return exact_tanh(x); }
#else
#if defined(FP8)
using Pair = unsigned short;
__device__ Pair to_pair(float2 values) {
  Pair pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(values.y), "f"(values.x));
  return pair;
}
#else
using Pair = unsigned;
__device__ Pair to_pair(float2 values) {
  Pair pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values.y), "f"(values.x));
  return pair;
}
#endif

// The hardware's tanh is about as exact as FP16.
__device__ float gate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ float gate_sigmoid(float x) { return fmaf(.5f, gate_tanh(.5f * x), .5f); }
#endif

constexpr int ELEMENT_BYTES = sizeof(Pair) / 2;

// A GRU has no cell, so its output stands in for one. That keeps it in FP32 from step to step.
__device__ float2 *state_pair(const Buffers &buffers, int state, int layer, bool cell, int unit) {
  return (float2 *)(buffers.states + ((size_t(state) * LAYERS + layer) * 2 + (cell && !is_gru(layer))) * UNITS + unit);
}

__device__ float2 initial_pair(const Buffers &buffers, const Run &run, int layer, bool cell, int unit) {
  return run.load == NOWHERE ? float2{0, 0} : __ldcg(state_pair(buffers, run.load, layer, cell, unit));
}

__device__ float scaled(float value, const Scaling scaling, float limit) {
  const float clipped = fminf(fmaxf((value - scaling.centre) * scaling.scale, scaling.least), scaling.greatest);
  return fminf(fmaxf(clipped, -limit), limit);
}

__device__ const float *input_row(const Buffers &buffers, const Run &run, int step) {
  return step < run.remembered
             ? buffers.history + (size_t(run.instrument) * WINDOW + (run.position + step) % WINDOW) * INPUTS
             : buffers.values + size_t(run.arrival + step - run.remembered) * INPUTS;
}

// Returns a unit's output, from the sums of its gates in the order of `network.py`.
template <bool IS_EXACT = false>
__device__ float step_unit(int layer, float &cell, float first, float second, float third, float fourth) {
  const auto sigmoid = [](float x) { return IS_EXACT ? exact_sigmoid(x) : gate_sigmoid(x); };
  const auto squash = [](float x) { return IS_EXACT ? exact_tanh(x) : gate_tanh(x); };
  if (is_gru(layer)) {
    const float keeping = sigmoid(first), candidate = squash(fmaf(sigmoid(second), third, fourth));
    return cell = fmaf(keeping, cell - candidate, candidate);
  }
  const float opening = sigmoid(first), showing = sigmoid(second), keeping = sigmoid(third);
  cell = fmaf(keeping, cell, opening * squash(fourth));
  return showing * squash(cell);
}

__device__ float2 step_pair(int layer, float2 &cells, const float2 (&gates)[GATES]) {
  return {step_unit(layer, cells.x, gates[0].x, gates[1].x, gates[2].x, gates[3].x),
          step_unit(layer, cells.y, gates[0].y, gates[1].y, gates[2].y, gates[3].y)};
}

// Hands on what outlives a run: an output that the head will read, and the state at its end.
__device__ void keep_results(const Buffers &buffers, const Run &run, int layer, int step, int unit, float2 outputs,
                             float2 cells) {
  if (layer == LAYERS - 1 && run.scored_from <= step && step < run.steps)
    *(float2 *)(buffers.tops + size_t(run.arrival + step - run.remembered) * UNITS + unit) = outputs;
  if (step == run.steps - 1 && run.store != NOWHERE) {
    *state_pair(buffers, run.store, layer, false, unit) = outputs;
    *state_pair(buffers, run.store, layer, true, unit) = cells;
  }
}
