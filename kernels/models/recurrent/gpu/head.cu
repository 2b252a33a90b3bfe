// The dense head, run by a whole block on one vector in shared memory. See HeadStage in `network.py`.

__shared__ float head_vector[HEAD_VALUES];

template <class Combine>
__device__ float across_warp(float value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

__device__ float warp_sum(float value) {
  return across_warp(value, [](float left, float right) { return left + right; });
}

__device__ float activate(float x, const Stage &stage) {
  switch (stage.activation) {
    case CLIP: return fminf(fmaxf(x, stage.alpha), stage.beta);
    case LEAKY_RELU: return x > 0 ? x : stage.alpha * x;
    case ELU: return x > 0 ? x : stage.alpha * expm1f(x);
    case TANH: return tanhf(x);
    case SIGMOID: return 1 / (1 + expf(-x));
    case SOFTPLUS: return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    case ERF: return erff(x);
    case EXP: return expf(x);
    case POSITIVE: return x > 0;
    default: return x;
  }
}

// Run by one warp.
__device__ void activate_together(float *sums, const Stage &stage) {
  const int lane = threadIdx.x, count = stage.outputs;
  if (stage.activation == PRODUCT) {
    for (int index = lane; index < count / 2; index += 32) sums[index] *= sums[count / 2 + index];
    return;
  }
  const bool normalise = stage.activation == NORMALISE;
  float centre = normalise ? 0 : sums[0], spread = 0;
  for (int index = lane; index < count; index += 32)
    centre = normalise ? centre + sums[index] : fmaxf(centre, sums[index]);
  centre = normalise ? warp_sum(centre) / count : across_warp(centre, [](float a, float b) { return fmaxf(a, b); });
  for (int index = lane; index < count; index += 32) {
    const float x = sums[index] - centre;
    spread += normalise ? x * x : expf(x);
  }
  spread = warp_sum(spread);
  for (int index = lane; index < count; index += 32) {
    const float x = sums[index] - centre;
    sums[index] = normalise                     ? x / sqrtf(spread / count + stage.alpha)
                  : stage.activation == SOFTMAX ? expf(x) / spread
                                                : x - logf(spread);
  }
}

// Returns the scores. The caller has filled `head_vector` with the top layer's output, and synchronised.
__device__ const float *run_head(const float *__restrict__ all_weights) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int number = 0; number < STAGE_COUNT; number++) {
    const Stage stage = head_stage(number);
    const float *weights = all_weights + stage.weights;
    for (int column = threadIdx.x / 32; column < stage.outputs; column += blockDim.x / 32) {
      const float bias = weights[stage.outputs * stage.inputs + column];
      float sum = 0;
#pragma unroll 8
      for (int index = lane; index < stage.inputs; index += 32)
        sum = fmaf(weights[column * stage.inputs + index], head_vector[stage.source + index], sum);
      sum = warp_sum(sum) + bias;
      if (lane == 0) head_vector[stage.target + column] = activate(sum, stage);
    }
    __syncthreads();
    if (stage.activation >= PRODUCT) {
      if (threadIdx.x < 32) activate_together(head_vector + stage.target, stage);
      __syncthreads();
    }
  }
  return head_vector + HEAD_VALUES - OUTPUTS;
}

// One block for each arrival: brings in its values, from inputs that are in the order of their steps.
extern "C" __global__ void collect(float *values, const float *inputs, const Arrival *arrivals) {
  const size_t index = blockIdx.x, step = arrivals[index].step;
  for (int column = threadIdx.x; column < INPUTS; column += blockDim.x)
    values[index * INPUTS + column] = inputs[step * INPUTS + column];
}

// One block for each arrival: remembers it and, if it is due, scores it.
extern "C" __global__ void finish(const Model model, const Buffers buffers, const Arrival *arrivals, float *scores) {
  const size_t index = blockIdx.x;
  const Arrival arrival = arrivals[index];
  if (arrival.history_row != NOWHERE)
    for (int column = threadIdx.x; column < INPUTS; column += blockDim.x)
      buffers.history[size_t(arrival.history_row) * INPUTS + column] = buffers.values[index * INPUTS + column];
  if (!arrival.scored) return;
  for (int unit = threadIdx.x; unit < TOP_UNITS; unit += blockDim.x) head_vector[unit] = buffers.tops[index * UNITS + unit];
  __syncthreads();
  const float *results = run_head(model.head);
  for (int column = threadIdx.x; column < OUTPUTS; column += blockDim.x)
    if (isfinite(results[column])) scores[size_t(arrival.step) * OUTPUTS + column] = results[column];
}
