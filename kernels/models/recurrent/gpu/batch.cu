// The throughput path: all the runs of a batch in one launch.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    make_runs(const Model model, const Buffers buffers, const Run *runs, int run_count) {
  for (int row = threadIdx.x; row < ROWS; row += THREADS) {
    const int index = blockIdx.x * ROWS + row;
    tile[row] = index < run_count ? runs[index] : NO_RUN;
  }
  __syncthreads();
  gather_inputs(model, buffers);
  run_layers<INPUT_WIDTH>(model, buffers, model.bias, [] { __syncthreads(); });
}
