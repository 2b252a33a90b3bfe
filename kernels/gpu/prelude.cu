// Types and helpers for the generated source. Step and Batch mirror STEP and BATCH, field for field.

#define NULL_VALUE __longlong_as_double(0x7ff8000000000000LL)
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)

struct __align__(16) Step {
  long long ts;
  int instrument;
  unsigned moves, local_s;
  int session;
  double values[5];
};

struct Batch {
  // In order of arrival, where the host wrote them.
  const Step* arrived_steps;
  const int* arrived_rows;
  const int* arrived_places;  // where each step goes when they are grouped by instrument
  const int* arrived_starts;
  // Grouped by instrument, in device memory. Group g is from starts[g] up to starts[g + 1].
  Step* steps;
  int* rows;
  int* origins;  // each step's index in order of arrival, which is also its row of ports
  int* starts;

  double* state;
  double* ports;
  double* constants;
  double** books;
  double* queries;
  unsigned char* book_faults;  // on the host, in order of arrival
  long long step_count, group_count, steps_max, output_count, port_count, query_count;
  void* results[OUTPUTS_MAX];
};

struct History {
  double* ring;
  long long mask, pushed;
};

template <int N>
struct Floats {
  double item[N];
};

__device__ __forceinline__ double* at(double* pointer, long long offset) { return pointer + offset; }

// Copy between ranges that may overlap. Loading a run before storing it overlaps the loads' latencies.
__device__ void move(double* target, const double* source, long long count) {
  constexpr int RUN = 16;
  const int direction = target < source ? 1 : -1;
  for (long long done = 0; done < count; done += RUN) {
    const long long first = direction > 0 ? done : count - 1 - done;
    double run[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if (done + i < count) run[i] = source[first + direction * i];
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if (done + i < count) target[first + direction * i] = run[i];
  }
}

// This thread's first group, where each thread takes whole groups. Busy instruments come early, and
// threads of one warp wait for each other, so neighbouring groups go to different warps.
__device__ __forceinline__ int first_group() {
  return (threadIdx.x % 32 * (BLOCK_THREADS / 32) + threadIdx.x / 32) * gridDim.y + blockIdx.y;
}

// An instrument's steps are a serial chain, so waiting for each one's memory would set the pace.
__device__ __forceinline__ Step read_step(const Batch& batch, int place) {
#ifdef __CUDA_ARCH__
  asm("prefetch.global.L1 [%0];" ::"l"(batch.steps + place + PREFETCH_STEPS));
#endif
  return batch.steps[place];
}

__device__ __forceinline__ float to_float32(double value) {
  return ::fabs(value) <= 3.4028234663852886e38 ? value : NULL_VALUE;
}

__device__ __forceinline__ double* ports_of(const Batch& batch, int place) {
  return batch.ports + batch.origins[place] * batch.port_count;
}

template <typename Float>
__device__ __forceinline__ void write(const Batch& batch, int output, int place, int width, int column, double value) {
  const long long row = __ldg(batch.rows + output * batch.steps_max + place);
  if (row >= 0) ((Float*)batch.results[output])[row * width + column] = sizeof(Float) == 4 ? to_float32(value) : value;
}
