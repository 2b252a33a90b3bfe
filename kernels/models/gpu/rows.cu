// What kernels that score single rows share. rows.py defines INPUTS, OUTPUTS and THREADS.

struct Steps {
  double *ports;       // [steps][width], on the device or mapped from the host
  const int *rows;     // the steps in hand; the complement of one whose symbol is not scored
  const int *columns;  // the ports of the inputs; then those of the scores, and of the version
  long long width, count, version;
};

#define INFINITE __longlong_as_double(0x7ff0000000000000LL)
#define NO_VALUE __longlong_as_double(0x7ff8000000000000LL)

// The ports of a step, for a whole block. If its symbol is not scored, they get nulls and none are returned.
__device__ double *ports_to_score(const Steps &steps, int index) {
  const int step = steps.rows[index];
  double *row = steps.ports + (step < 0 ? ~step : step) * steps.width;
  if (step >= 0) return row;
  for (int column = threadIdx.x; column <= OUTPUTS; column += THREADS) row[steps.columns[INPUTS + column]] = NO_VALUE;
  return nullptr;
}

template <class Score>
__device__ void give_scores(const Steps &steps, double *row, Score score_of) {
  const int *results = steps.columns + INPUTS;
  for (int output = threadIdx.x; output < OUTPUTS; output += THREADS) {
    const double score = score_of(output);
    row[results[output]] = isfinite(score) ? score : NO_VALUE;
  }
  if (threadIdx.x == 0) row[results[OUTPUTS]] = steps.version;
}
