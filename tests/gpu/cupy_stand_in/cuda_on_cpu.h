// Enough of CUDA to run the generated kernels on a CPU, one thread after another.
//
// A GPU promises no order among blocks or threads, so here they run backwards: code that counts on
// the usual order gives wrong answers. Threads that meet at barriers each get a stack of their own.
#ifdef __APPLE__
#define _XOPEN_SOURCE 700
#endif
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ static inline
#define __shared__ static

struct Index { unsigned x; };
static Index blockIdx, blockDim, gridDim, threadIdx;

#define ONE(name) extern "C" double name(double); extern "C" float name##f(float);
#define TWO(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
ONE(acos) ONE(acosh) ONE(asin) ONE(asinh) ONE(atan) ONE(atanh) ONE(ceil) ONE(cos) ONE(cosh)
ONE(erf) ONE(exp) ONE(expm1) ONE(fabs) ONE(floor) ONE(log) ONE(log10) ONE(log1p) ONE(log2)
ONE(rint) ONE(sin) ONE(sinh) ONE(sqrt) ONE(tan) ONE(tanh) ONE(trunc)
TWO(atan2) TWO(copysign) TWO(fmod) TWO(hypot) TWO(nextafter) TWO(pow)

template <class To, class From> static To same_bits(From x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}
static float __uint_as_float(unsigned x) { return same_bits<float>(x); }
static double __longlong_as_double(long long x) { return same_bits<double>(x); }

#define ATOMIC(T) static T atomicAdd(T* place, T x) { T old = *place; *place += x; return old; }
ATOMIC(float) ATOMIC(double) ATOMIC(unsigned) ATOMIC(unsigned long long)
template <class T> static void atomicMax(T* place, T x) { if (x > *place) *place = x; }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

static ucontext_t scheduler, fibres[1024];
static char stacks[1024][1 << 15];
static bool finished[1024], in_fibre;
static void (*work)(void*);
static void* job;

struct MetBarrier {};

static void __syncthreads() {
  if (!in_fibre) throw MetBarrier();
  swapcontext(&fibres[threadIdx.x], &scheduler);
}

static void fibre() {
  work(job);
  finished[threadIdx.x] = true;
}

static void run_block_with_barriers() {
  for (unsigned t = 0; t < blockDim.x; t++) {
    getcontext(&fibres[t]);
    fibres[t].uc_stack.ss_sp = stacks[t];
    fibres[t].uc_stack.ss_size = sizeof stacks[t];
    fibres[t].uc_link = &scheduler;
    makecontext(&fibres[t], fibre, 0);
    finished[t] = false;
  }
  // Either order alone would hide some missing barriers.
  for (unsigned done = 0; !done;) {
    for (unsigned t = 0; t < blockDim.x; t++) {
      threadIdx.x = blockIdx.x % 2 ? blockDim.x - 1 - t : t;
      swapcontext(&scheduler, &fibres[threadIdx.x]);
      done += finished[threadIdx.x];
    }
    if (done && done != blockDim.x) __builtin_trap();  // some wait for others that have left
  }
}

// Stacks are slow, so a block gets them only once its first thread has come to a barrier. Until then
// a thread has written to nothing but shared memory.
static void run_grid(unsigned blocks, unsigned threads) {
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    try {
      for (threadIdx.x = threads; threadIdx.x--;) work(job);
    } catch (MetBarrier) {
      if (threadIdx.x != threads - 1) __builtin_trap();  // others have left without it
      in_fibre = true, run_block_with_barriers(), in_fibre = false;
    }
  }
}

template <class Table>
static void launch(void (*kernel)(Table), unsigned blocks, unsigned threads, void* table) {
  struct Job { void (*kernel)(Table); Table* table; } own = {kernel, (Table*)table};
  job = &own;
  work = [](void* job) { ((Job*)job)->kernel(*((Job*)job)->table); };
  run_grid(blocks, threads);
}
