// Bring a batch into device memory, grouped by instrument. Four threads carry each step, so that a
// warp reads one unbroken stretch of host memory.
extern "C" __global__ void gather(const __grid_constant__ Batch batch) {
  const int thread = blockIdx.y * BLOCK_THREADS + threadIdx.x, index = thread / 4, quarter = thread % 4;
  if (thread <= batch.group_count) batch.starts[thread] = batch.arrived_starts[thread];
  if (index >= batch.step_count) return;
  const int place = batch.arrived_places[index];
  ((int4*)(batch.steps + place))[quarter] = ((const int4*)(batch.arrived_steps + index))[quarter];
  batch.origins[place] = index;
  for (int output = quarter; output < batch.output_count; output += 4)
    batch.rows[output * batch.steps_max + place] = batch.arrived_rows[output * batch.steps_max + index];
}
