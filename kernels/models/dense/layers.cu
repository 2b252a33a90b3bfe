// Scores rows with dense layers: a block takes a row, and each of its threads one sum at a time.
// Sums are in float64 and in the order of `run_head` in head.py, so they have the CPU's bits.
// gpu.py defines Stage and the activations, and network.py describes them.

struct Batch {
  Steps steps;
  const Stage *stages;
  const double *weights, *bounds;
  double *vectors;  // [blocks][vector_length]
  long long stage_count, vector_length, takes_float32;
};

__device__ double activate(double x, const Stage &stage) {
  switch (stage.activation) {
    case CLIP: return x < stage.alpha ? stage.alpha : x > stage.beta ? stage.beta : x;
    case LEAKY_RELU: return x > 0 ? x : stage.alpha * x;
    case ELU: return x > 0 ? x : stage.alpha * expm1(x);
    case TANH: return tanh(x);
    case SIGMOID: return 1 / (1 + exp(-x));
    case SOFTPLUS: return fmax(x, 0.0) + log1p(exp(-fabs(x)));
    case ERF: return erf(x);
    case EXP: return exp(x);
    case POSITIVE: return x > 0;
  }
  return x;
}

// Each thread works out the centre and the spread for itself, which keeps the order of those sums.
__device__ void activate_together(double *sums, const Stage &stage) {
  const int count = stage.outputs;
  const bool normalise = stage.activation == NORMALISE;
  double centre = normalise ? 0 : -INFINITE, spread = 0;
  for (int column = 0; column < count; ++column)
    centre = normalise ? centre + sums[column] / count : fmax(centre, sums[column]);
  for (int column = 0; column < count; ++column) {
    const double x = sums[column] - centre;
    spread += normalise ? x * x / count : exp(x);
  }
  __syncthreads();
  for (int column = threadIdx.x; column < count; column += THREADS) {
    const double x = sums[column] - centre;
    sums[column] = normalise                     ? x / sqrt(spread + stage.alpha)
                   : stage.activation == SOFTMAX ? exp(x) / spread
                                                 : x - log(spread);
  }
}

__device__ void run_stage(const Stage stage, const double *weights, double *vector) {
  double *sums = vector + stage.target;
  for (int column = threadIdx.x; column < stage.outputs; column += THREADS) {
    double sum = weights[stage.inputs * stage.outputs + column];
    for (int index = 0; index < stage.inputs; ++index) {
      const double weight = weights[index * stage.outputs + column];
      if (weight != 0) sum += weight * vector[stage.source + index];  // an unused value may be infinite
    }
    sums[column] = activate(sum, stage);
  }
  __syncthreads();
  if (stage.activation == PRODUCT)
    for (int column = threadIdx.x; column < stage.outputs / 2; column += THREADS)
      sums[column] *= sums[stage.outputs / 2 + column];
  if (stage.activation >= SOFTMAX) activate_together(sums, stage);
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) score_rows(const Batch batch) {
  __shared__ bool is_null[THREADS];
  double *vector = batch.vectors + blockIdx.x * batch.vector_length;
  for (int index = blockIdx.x; index < batch.steps.count; index += gridDim.x) {
    double *row = ports_to_score(batch.steps, index);
    if (!row) continue;
    bool has_null = false;
    for (int column = threadIdx.x; column < INPUTS; column += THREADS) {
      const double value = row[batch.steps.columns[column]];
      has_null |= !isfinite(float(value));
      const double taken = batch.takes_float32 ? float(value) : value;
      vector[column] = fmin(fmax(taken, batch.bounds[column]), batch.bounds[INPUTS + column]);
    }
    is_null[threadIdx.x] = has_null;
    __syncthreads();
    for (int thread = 0; thread < min(INPUTS, THREADS); ++thread) has_null |= is_null[thread];
    for (int number = 0; number < batch.stage_count; ++number)
      run_stage(batch.stages[number], batch.weights + batch.stages[number].weights, vector);
    const double *scores = vector + batch.vector_length - OUTPUTS;
    give_scores(batch.steps, row, [&](int output) { return has_null ? NO_VALUE : scores[output]; });
    __syncthreads();
  }
}
