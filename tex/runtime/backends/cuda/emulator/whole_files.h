/* As much of CUDA's runtime as the host code of a custom operator usually needs. It follows warps.h. */
#define __host__
#define __constant__

tex_ordered(long) tex_ordered(unsigned long)
static inline float min(float a, float b) { return fminf(a, b); }
static inline float max(float a, float b) { return fmaxf(a, b); }
static inline double min(double a, double b) { return fmin(a, b); }
static inline double max(double a, double b) { return fmax(a, b); }
template <class T> static inline T __ldg(const T *place) { return *place; }

/* ---- Errors and memory. Work is done when its call returns, so streams mean nothing. ---- */

typedef struct CUstream_st *cudaStream_t;
enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation = 2, cudaErrorInvalidConfiguration = 9, cudaErrorLaunchFailure = 719 };
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };

static thread_local cudaError_t tex_error;

static inline cudaError_t cudaPeekAtLastError() { return tex_error; }
static inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
static inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
static inline const char *cudaGetErrorString(cudaError_t error) { return error ? "an emulated call failed" : "no error"; }

static inline cudaError_t cudaGetLastError() {
  const cudaError_t last = tex_error;
  return tex_error = cudaSuccess, last;
}

template <class T> static inline cudaError_t cudaMalloc(T **place, size_t bytes) {
  return posix_memalign((void **)place, 256, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

static inline cudaError_t cudaFree(void *memory) { return free(memory), cudaSuccess; }

static inline cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t = 0) {
  return memmove(to, from, bytes), cudaSuccess;
}

static inline cudaError_t cudaMemset(void *to, int byte, size_t bytes, cudaStream_t = 0) {
  return memset(to, byte, bytes), cudaSuccess;
}

#define cudaMemcpyAsync cudaMemcpy
#define cudaMemsetAsync cudaMemset

/* ---- Launches. Every kernel runs as fibers, since a header may hide its barriers. ---- */

struct dim3 : tex_dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : tex_dim3{x, y, z} {}
};

static __shared__ __align__(32) unsigned char tex_dynamic_shared[TEX_SHARED_BYTES];

static int (*tex_launch)(void *, void (*)(tex_block *, tex_dim3), int, const tex_dim3 *, const tex_dim3 *, unsigned,
                         const void *, char *);
static void *tex_pool;

extern "C" void tex_connect(decltype(tex_launch) launch, void *pool) { tex_launch = launch, tex_pool = pool; }

template <class Work> static void tex_run(tex_block *block, tex_dim3 thread) {
  const tex_room shared = {tex_dynamic_shared, sizeof tex_dynamic_shared};
  tex_enter<true, 1>(block, thread, shared, [](const tex_argument *args) { (*(const Work *)args[0].slot)(); });
}

template <class Kernel> static auto tex_launcher(Kernel kernel, dim3 grid, dim3 size, size_t shared = 0, cudaStream_t = 0) {
  return [=](auto... args) {
    const auto work = [&] { kernel(args...); };
    const tex_argument slot = {(unsigned long long)&work};
    const double threads = 1.0 * size.x * size.y * size.z;
    if (!(grid.x && grid.y && grid.z && threads) || threads > 1024 || shared > TEX_SHARED_BYTES)
      tex_error = cudaErrorInvalidConfiguration;
    else if (tex_launch(tex_pool, tex_run<decltype(work)>, true, &grid, &size, shared, &slot, nullptr))
      tex_error = cudaErrorLaunchFailure;
  };
}
