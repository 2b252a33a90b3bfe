// Scores rows with a forest: a block takes a row, and each of its threads one tree at a time.
// forest.py describes the nodes.

enum Link { IDENTITY, LOGISTIC, SOFTMAX, EXPONENTIAL, SOFTPLUS, SIGNED_SQUARE, STEP };

struct __align__(16) Node {
  double value;
  unsigned reading, left;
};

struct Batch {
  Steps steps;
  const Node *nodes;
  const long long *first_trees;
  long long link;
};

#define LARGEST __longlong_as_double(0x7fefffffffffffffLL)

__device__ double linked(long long link, const double *sums, int output) {
  const double sum = sums[output];
  switch (link) {
    case LOGISTIC: return 1 / (1 + exp(-sum));
    case EXPONENTIAL: return exp(sum);
    case SOFTPLUS: return log1p(exp(sum));
    case SIGNED_SQUARE: return sum * fabs(sum);
    case STEP: return sum > 0;
    case SOFTMAX: {
      double greatest = -INFINITE, divisor = 0;
      for (int each = 0; each < OUTPUTS; ++each) greatest = fmax(greatest, sums[each]);
      for (int each = 0; each < OUTPUTS; ++each) divisor += exp(sums[each] - greatest);
      return exp(sum - greatest) / divisor;
    }
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) score_rows(const Batch batch) {
  __shared__ double readings[2 * INPUTS + 1], leaves[THREADS], sums[OUTPUTS];
  const int thread = threadIdx.x;
  double *row = ports_to_score(batch.steps, blockIdx.x);
  if (!row) return;

  if (thread == 0) readings[0] = -INFINITE;
  for (int column = thread; column < INPUTS; column += THREADS) {
    const double value = row[batch.steps.columns[column]];
    readings[2 * column + 1] = isnan(value) ? -INFINITE : fmin(value, LARGEST);
    readings[2 * column + 2] = isnan(value) ? INFINITE : fmin(value, LARGEST);
  }
  __syncthreads();

  for (int output = 0; output < OUTPUTS; ++output) {
    const int stop = batch.first_trees[output + 1];
    double sum = 0;
    for (int first = batch.first_trees[output]; first < stop; first += THREADS) {
      const int walks = min(THREADS, stop - first);
      if (thread < walks) {
        Node node = batch.nodes[first + thread];
        while (node.reading) node = batch.nodes[node.left + (readings[node.reading] > node.value)];
        leaves[thread] = node.value;
      }
      __syncthreads();
      // One thread adds, in the trainer's order, so the sum has the CPU's bits. Other blocks fill the wait.
      if (thread == 0)
        for (int walk = 0; walk < walks; ++walk) sum += leaves[walk];
      __syncthreads();
    }
    if (thread == 0) sums[output] = sum;
  }
  __syncthreads();
  give_scores(batch.steps, row, [&](int output) { return linked(batch.link, sums, output); });
}
