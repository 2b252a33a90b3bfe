// Bring a batch into device memory, grouped by instrument. Four threads carry each step, so that a
// warp reads one unbroken stretch of host memory. All reads come first, to cross the link together.
extern "C" __global__ void gather(const __grid_constant__ Batch batch) {
  const int thread = blockIdx.y * BLOCK_THREADS + threadIdx.x, index = thread / 4, quarter = thread % 4;
  if (index >= batch.step_count) return;
  const int start = thread <= batch.group_count ? batch.arrived_starts[thread] : 0;
  const int place = batch.arrived_places[index];
  const int4 bytes = ((const int4*)(batch.arrived_steps + index))[quarter];
  int rows[OUTPUT_COUNT];
  for (int output = 0; output < OUTPUT_COUNT; ++output) rows[output] = batch.arrived_rows[output * batch.steps_max + index];

  if (thread <= batch.group_count) batch.starts[thread] = start;
  Entry& entry = batch.entries[place];
  ((int4*)&entry.step)[quarter] = bytes;
  if (quarter) return;
  entry.origin = index;
  for (int output = 0; output < OUTPUT_COUNT; ++output) entry.rows[output] = rows[output];
}
