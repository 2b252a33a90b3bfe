// When a grid's rows go straight to the host, the link is full, and a busy instrument's chain of steps
// would queue behind everyone else's writes. So after its first run it writes to device memory, and
// this sends those rows on at the end, a warp to each.
extern "C" __global__ void send_held_rows(const __grid_constant__ Batch batch) {
  using Warp = Team<WARP_THREADS>;
  for (int place = HISTORY_SLACK + Warp::number(); place < batch.step_count; place += Warp::count()) {
    const Entry& entry = batch.entries[place];
    if (entry.step.instrument != batch.entries[place - HISTORY_SLACK].step.instrument) continue;
    for (int output = 0; output < OUTPUT_COUNT; ++output) {
      if (entry.rows[output] < 0 || batch.held_results[output] == batch.results[output]) continue;
      const long long words = batch.row_bytes[output] / sizeof(int), first = entry.rows[output] * words;
      for (long long word = first + Warp::member(); word < first + words; word += WARP_THREADS)
        ((int*)batch.results[output])[word] = __ldg((const int*)batch.held_results[output] + word);
    }
  }
}
