// Between the feature kernels' ports and a model, without leaving the device.

constexpr int BLOCK_STEPS = 32;  // as in ports.py

struct Ports {
  double *values;      // [steps][width]
  const int *rows;     // the steps in hand, in host memory
  const int *columns;  // the ports of the inputs; then those of the scores, and of the version
  long long width, inputs, outputs;
};

// A step's `reference` tells the host where its inputs are, or is NaN if the model must leave it out.
// A block takes BLOCK_STEPS steps, so that rows and references cross the link in whole lines.
extern "C" __global__ void take_inputs(const Ports ports, float *inputs, float *scores, double *references, int count) {
  __shared__ int rows[BLOCK_STEPS];
  __shared__ bool are_valid[BLOCK_STEPS];
  const size_t first = blockIdx.x * BLOCK_STEPS;
  const int own_count = min(BLOCK_STEPS, int(count - first)), lane = threadIdx.x % 32;
  if (threadIdx.x < own_count) rows[threadIdx.x] = ports.rows[first + threadIdx.x];
  __syncthreads();
  for (int own = threadIdx.x / 32; own < own_count; own += blockDim.x / 32) {
    const double *row = ports.values + rows[own] * ports.width;
    bool is_valid = true;
    for (int column = lane; column < ports.inputs; column += 32) {
      const float value = inputs[(first + own) * ports.inputs + column] = row[ports.columns[column]];
      is_valid &= isfinite(value);
    }
    for (int column = lane; column < ports.outputs; column += 32) scores[(first + own) * ports.outputs + column] = nanf("");
    is_valid = __all_sync(~0u, is_valid);
    if (lane == 0) are_valid[own] = is_valid;
  }
  __syncthreads();
  if (threadIdx.x < own_count) references[first + threadIdx.x] = are_valid[threadIdx.x] ? double(first + threadIdx.x) : nan("");
}

// A thread for each step. Those after the first `scored` are of symbols that the model does not score.
extern "C" __global__ void give_scores(const Ports ports, const float *scores, int scored, int count, double version) {
  const int step = blockIdx.x * blockDim.x + threadIdx.x;
  if (step >= count) return;
  double *row = ports.values + ports.rows[step] * ports.width;
  for (int column = 0; column <= ports.outputs; column++)
    row[ports.columns[ports.inputs + column]] =
        step >= scored ? nan("") : column == ports.outputs ? version : scores[step * ports.outputs + column];
}

// Each of `moves` is a row of the target, then one of the source.
extern "C" __global__ void copy_rows(float *target, const float *source, const int2 *moves, long long width) {
  const int2 move = moves[blockIdx.x];
  for (int column = threadIdx.x; column < width; column += blockDim.x)
    target[move.x * width + column] = source[move.y * width + column];
}
