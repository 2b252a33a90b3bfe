// Between the feature kernels' ports and a model, without leaving the device. A block takes one step.

struct Ports {
  double *values;      // [steps][width]
  const int *rows;     // the steps in hand
  const int *columns;  // the ports of the inputs; then those of the scores, and of the version
  long long width, inputs, outputs;
};

// A step's `reference` tells the host where its inputs are, or is NaN if the model must leave it out.
extern "C" __global__ void take_inputs(const Ports ports, float *inputs, float *scores, double *references) {
  const size_t step = blockIdx.x;
  const double *row = ports.values + ports.rows[step] * ports.width;
  bool is_valid = true;
  for (int column = threadIdx.x; column < ports.inputs; column += blockDim.x) {
    const float value = inputs[step * ports.inputs + column] = row[ports.columns[column]];
    is_valid &= isfinite(value);
  }
  for (int column = threadIdx.x; column < ports.outputs; column += blockDim.x)
    scores[step * ports.outputs + column] = nanf("");
  is_valid = __syncthreads_and(is_valid);
  if (threadIdx.x == 0) references[step] = is_valid ? double(step) : nan("");
}

// The steps after the first `scored` are of symbols that the model does not score.
extern "C" __global__ void give_scores(const Ports ports, const float *scores, int scored, double version) {
  const int step = blockIdx.x;
  double *row = ports.values + ports.rows[step] * ports.width;
  for (int column = threadIdx.x; column <= ports.outputs; column += blockDim.x)
    row[ports.columns[ports.inputs + column]] =
        step >= scored ? nan("") : column == ports.outputs ? version : scores[step * ports.outputs + column];
}

// Each of `moves` is a row of the target, then one of the source.
extern "C" __global__ void copy_rows(float *target, const float *source, const int2 *moves, long long width) {
  const int2 move = moves[blockIdx.x];
  for (int column = threadIdx.x; column < width; column += blockDim.x)
    target[move.x * width + column] = source[move.y * width + column];
}
