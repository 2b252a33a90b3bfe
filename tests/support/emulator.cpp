// Just enough of CUDA to run generated kernels on the host. A block's threads are fibers, each run
// until it ends or reaches a barrier: the schedule that lets one lane get furthest ahead of the others.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define __ldg(pointer) (*(pointer))

struct int4 { int x, y, z, w; };
struct Index { int x, y; };
static Index threadIdx, blockIdx, blockDim, gridDim;

static double __longlong_as_double(long long bits) {
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static long long __double_as_longlong(double value) {
  long long bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static void __threadfence() {}

static unsigned long long atomicExch(unsigned long long* word, unsigned long long value) {
  const unsigned long long earlier = *word;
  *word = value;
  return earlier;
}

static double atomicAdd(double* word, double value) {
  const double earlier = *word;
  *word += value;
  return earlier;
}

constexpr int THREADS_MAX = 128;
static ucontext_t scheduler, fibers[THREADS_MAX];
static char stacks[THREADS_MAX][1 << 17];
static bool has_ended[THREADS_MAX];

static void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }
static void __syncwarp() { __syncthreads(); }
static int min(int a, int b) { return a < b ? a : b; }

#include "generated.cu"

static void (*current_kernel)(Batch);
static Batch* current_batch;

static void run_thread() {
  current_kernel(*current_batch);
  has_ended[threadIdx.x] = true;
}

extern "C" int size_of_batch() { return sizeof(Batch); }

extern "C" int cuCtxSetCurrent(void*) { return 0; }

extern "C" int cuLaunchKernel(void (*kernel)(Batch), int blocks_x, int blocks_y, int, int threads, int, int, int,
                              void*, Batch** arguments, void*) {
  current_kernel = kernel, current_batch = arguments[0], gridDim = {blocks_x, blocks_y}, blockDim = {threads, 1};
  for (int thread = 0; thread < threads; ++thread) getcontext(&fibers[thread]);
  for (blockIdx.y = blocks_y - 1; blockIdx.y >= 0; --blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < blocks_x; ++blockIdx.x) {
      for (int thread = 0; thread < threads; ++thread) {
        fibers[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
        fibers[thread].uc_link = &scheduler;
        makecontext(&fibers[thread], run_thread, 0);
        has_ended[thread] = false;
      }
      for (bool is_running = true; is_running;) {
        is_running = false;
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
          if (!has_ended[threadIdx.x]) is_running = true, swapcontext(&scheduler, &fibers[threadIdx.x]);
      }
    }
  return 0;
}
