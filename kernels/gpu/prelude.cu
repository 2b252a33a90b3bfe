// Types and helpers for the generated source. Step and Batch mirror STEP and BATCH, field for field.

#define NULL_VALUE __longlong_as_double(0x7ff8000000000000LL)
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)

struct __align__(16) Step {
  long long ts;
  int instrument, session, day_s;
  unsigned short trigger;
  unsigned char marks, place;
  double values[5];
};

struct Entry {
  Step step;
  int origin;  // its index in order of arrival, which is also its row of ports
  int rows[OUTPUT_COUNT];
};

struct Batch {
  // In order of arrival, where the host wrote them.
  const Step* arrived_steps;
  const int* arrived_rows;
  const int* arrived_places;  // where each step goes when they are grouped by instrument
  const int* arrived_starts;
  // Grouped by instrument, in device memory. Group g is from starts[g] up to starts[g + 1].
  // After `gather`, a launch is given the groups of one part of the batch.
  Entry* entries;
  int* starts;

  double* state;
  double* pool;
  double* ports;
  double* constants;
  double** books;
  double* queries;
  unsigned char* book_faults;  // on the host, in order of arrival
  unsigned char* skips;        // the same, with one for each gate
  unsigned char* overflows;    // on the host: whether any row has a window that overflowed, then each row
  long long step_count, group_count, steps_max, port_count, query_count;
  void* results[OUTPUTS_MAX];
};

template <typename Real>
struct History {
  Real* ring;
  long long mask, pushed;
  History() = default;
  __device__ History(Real* ring, long long mask, long long pushed) : ring(ring), mask(mask), pushed(pushed) {}
};

struct Queue {
  double *state, *buffer;
  long long buffer_words;
  double* pool;
  long long item_words;
  __device__ Queue(double* state, double* buffer, long long buffer_words, double* pool, long long item_words)
      : state(state), buffer(buffer), buffer_words(buffer_words), pool(pool), item_words(item_words) {}
};

template <typename Real, int N>
struct Floats {
  Real item[N];
  __device__ Real operator[](int index) const { return item[index]; }
};

template <typename Real>
__device__ __forceinline__ Real* at(Real* pointer, long long offset) { return pointer + offset; }

__device__ __forceinline__ double instant_of(long long ts) { return __longlong_as_double(ts); }
__device__ __forceinline__ long long time_of(double instant) { return __double_as_longlong(instant); }

__device__ __forceinline__ long long thread_id() { return threadIdx.x * 33 / 32 + blockIdx.x * 7 + blockIdx.y * 5; }

// The fence puts a block's last writes before the word that hands it to another thread.
__device__ __forceinline__ double swap_atomically(double* words, long long index, double value) {
  __threadfence();
  return __longlong_as_double(atomicExch((unsigned long long*)words + index, __double_as_longlong(value)));
}

__device__ __forceinline__ double claim(double* words, long long index) { return swap_atomically(words, index, -1.0); }

__device__ __forceinline__ double add_atomically(double* words, long long index, double value) {
  return atomicAdd(words + index, value);
}

__device__ __forceinline__ void report_overflow(const Batch& batch, const Entry& entry) {
  for (int output = 0; output < OUTPUT_COUNT; ++output)
    if (entry.rows[output] >= 0) batch.overflows[0] = batch.overflows[1 + output * batch.steps_max + entry.rows[output]] = 1;
}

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

// The threads that take one instrument together: a warp, or a whole block.
template <int THREADS>
struct ThreadGroup {
  __device__ static int member() { return threadIdx.x % THREADS; }
  __device__ static int number() { return (blockIdx.y * BLOCK_THREADS + threadIdx.x) / THREADS; }
  __device__ static int count() { return gridDim.y * BLOCK_THREADS / THREADS; }

  // An instrument's steps are a serial chain, so waiting for each one's memory would set the pace.
  // This brings in a run of them at once. Its barriers also keep lanes that share a history from
  // getting further apart than that history's slack.
  __device__ static Entry* stage(const Entry* entries, int count) {
    __shared__ Entry runs[BLOCK_THREADS / THREADS][HISTORY_SLACK];
    Entry* run = runs[threadIdx.x / THREADS];
    meet();
    if (member() < count) run[member()] = entries[member()];
    meet();
    return run;
  }

  __device__ static void meet() { THREADS == WARP_THREADS ? __syncwarp() : __syncthreads(); }
};

__device__ __forceinline__ float to_float32(double value) {
  return ::fabs(value) <= 3.4028234663852886e38 ? value : NULL_VALUE;
}

template <typename Float>
__device__ __forceinline__ void write(void* rows, long long row, int width, int column, double value) {
  if (row >= 0) ((Float*)rows)[row * width + column] = sizeof(Float) == 4 ? to_float32(value) : value;
}
