// Lays out instruments' windows from the rows that they had before, and those that have just come.

struct Window {
  int instrument;
  int first, count;  // its new rows so far, as places in `order`
  int target;
};

// A block takes one window. It may write over the instrument's own history, as it reads ahead of itself.
extern "C" __global__ void lay_out(float *targets, const float *histories, const float *inputs, const int *order,
                                   const Window *windows) {
  const Window window = windows[blockIdx.x];
  const float *history = histories + size_t(window.instrument) * WINDOW * INPUTS;
  for (int start = 0; start < WINDOW * INPUTS; start += blockDim.x) {
    const int index = start + threadIdx.x, row = index / INPUTS + window.count, column = index % INPUTS;
    float value = 0;
    if (index < WINDOW * INPUTS)
      value = row < WINDOW ? history[row * INPUTS + column]
                           : inputs[size_t(order[window.first + row - WINDOW]) * INPUTS + column];
    __syncthreads();
    if (index < WINDOW * INPUTS) targets[size_t(window.target) * WINDOW * INPUTS + index] = value;
  }
}
