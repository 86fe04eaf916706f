/* As much of CUDA as generated kernels use, in plain C++. It follows block.h.
 *
 * It includes nothing, which keeps compiling quick and keeps the C library's macros away from users' names.
 */

#if TEX_WARP_SIZE == 64 && !defined __clang__ /* HIP keeps a product from fusing with a pragma that GCC ignores */
#pragma GCC optimize("fp-contract=off")
#endif

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __global__ __forceinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ thread_local /* a block stays on one CPU thread, which runs no other until it is done */

static thread_local tex_dim3 threadIdx, blockIdx, blockDim, gridDim;
static thread_local tex_block *tex_running;
static const int warpSize = TEX_WARP_SIZE;

/* What races.h does not see. */
#if !defined(TEX_FIND_RACES)
#define tex_unwatched
#elif defined(__clang__)
#define tex_unwatched __attribute__((disable_sanitizer_instrumentation))
#else
#define tex_unwatched __attribute__((no_sanitize_thread))
#endif

/* Stands for as long as a thread is in a call of the machine, which may run the block's other threads meanwhile. */
struct tex_turn {
  const tex_dim3 own = threadIdx;
  __forceinline__ tex_turn(int line) { tex_running->line = line; }
  __forceinline__ ~tex_turn() { threadIdx = own; }
};

static __forceinline__ void __syncthreads(int line = __builtin_LINE()) {
  const tex_turn turn(line);
  tex_running->sync_block(tex_running);
}

static __forceinline__ int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  const tex_turn turn(line);
  return tex_running->sync_or(tex_running, predicate);
}

/* ---- Entering a kernel ---- */

template <class To, class From> static __forceinline__ To tex_bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

/* Turns into whatever type the kernel's parameter has. A tensor map goes on through the slots after this one. */
struct tex_argument {
  unsigned long long slot;
  template <class T> operator T() const {
    T value;
    __builtin_memcpy(&value, this, sizeof value);
    return value;
  }
};

/* Changes nothing, but shows that indices made from threadIdx do not wrap. Register tiles vectorize only then. */
static __forceinline__ tex_dim3 tex_small(tex_dim3 d) { return {d.x & 2047, d.y & 2047, d.z & 2047}; }

/* A kernel with barriers is entered once for each `thread`. Any other runs its whole block here, inlined in a loop. */
template <bool has_barrier, int count, class Kernel>
static __forceinline__ void tex_enter(tex_block *block, tex_dim3 thread, tex_room dynamic_shared, Kernel kernel) {
  tex_argument args[count + 1]; /* a private copy, which the kernel's stores cannot be suspected of changing */
  __builtin_memcpy(args, block->args, count * sizeof *args);
  const tex_dim3 size = tex_small(block->size);
  tex_running = block, blockIdx = block->index, blockDim = size, gridDim = block->grid;
  block->dynamic_shared = dynamic_shared;
#ifdef TEX_FIND_RACES
  block->is_watched = true;
#endif
  if constexpr (has_barrier) {
    threadIdx = tex_small(thread);
    kernel(args);
  } else {
    for (unsigned z = 0; z < size.z; ++z)
      for (unsigned y = 0; y < size.y; ++y)
        for (unsigned x = 0; x < size.x; ++x) {
          threadIdx = {x, y, z};
          kernel(args);
        }
  }
}

/* ---- Vectors, for wide copies. UBSan checks their alignment. ---- */

#define tex_vectors(NAME, T) \
  struct __align__(8) NAME##2 { T x, y; }; struct __align__(16) NAME##4 { T x, y, z, w; };

tex_vectors(float, float) tex_vectors(int, int) tex_vectors(uint, unsigned)

/* ---- Arithmetic ---- */

/* These must agree with <math.h>, where that is included too. Those of macOS and musl say nothing of exceptions. */
#if defined(__APPLE__) || (defined(_MATH_H) && !defined(__GLIBC__))
#define tex_noexcept
#else
#define tex_noexcept noexcept
#endif
#define tex_unary(F) extern "C" double F(double) tex_noexcept; extern "C" float F##f(float) tex_noexcept;
#define tex_binary(F) extern "C" double F(double, double) tex_noexcept; extern "C" float F##f(float, float) tex_noexcept;
#define tex_ordered(T)                                    \
  static inline T min(T a, T b) { return a < b ? a : b; } \
  static inline T max(T a, T b) { return a < b ? b : a; }

tex_unary(exp) tex_unary(exp2) tex_unary(expm1) tex_unary(log) tex_unary(log2) tex_unary(log10) tex_unary(log1p)
tex_unary(sin) tex_unary(cos) tex_unary(tan) tex_unary(asin) tex_unary(acos) tex_unary(atan)
tex_unary(sinh) tex_unary(cosh) tex_unary(tanh) tex_unary(asinh) tex_unary(acosh) tex_unary(atanh)
tex_unary(floor) tex_unary(ceil) tex_unary(rint) tex_unary(round) tex_unary(trunc)
tex_unary(sqrt) tex_unary(cbrt) tex_unary(erf) tex_unary(erfc) tex_unary(lgamma) tex_unary(tgamma) tex_unary(fabs)
tex_binary(pow) tex_binary(atan2) tex_binary(hypot) tex_binary(copysign) tex_binary(fmod)
tex_binary(fmin) tex_binary(fmax)
extern "C" double fma(double, double, double) tex_noexcept; extern "C" float fmaf(float, float, float) tex_noexcept;
tex_ordered(int) tex_ordered(unsigned) tex_ordered(long long) tex_ordered(unsigned long long)

static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rcbrt(double x) { return 1 / cbrt(x); }
static inline float rcbrtf(float x) { return 1 / cbrtf(x); }
static inline double exp10(double x) { return pow(10, x); }
static inline float exp10f(float x) { return powf(10, x); }
static inline float __expf(float x) { return expf(x); }
static inline float __logf(float x) { return logf(x); }
static inline float __sinf(float x) { return sinf(x); }
static inline float __cosf(float x) { return cosf(x); }
static inline float __powf(float x, float y) { return powf(x, y); }
static inline float __fmul_rn(float a, float b) { volatile float unfused = a * b; return unfused; }
static inline double __dmul_rn(double a, double b) { volatile double unfused = a * b; return unfused; }
static inline float __fdividef(float x, float y) { return x / y; }
static inline int __popc(unsigned x) { return __builtin_popcount(x); }
static inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
static inline float __int_as_float(int x) { return tex_bits_as<float>(x); }
static inline double __longlong_as_double(long long x) { return tex_bits_as<double>(x); }
static inline int __float_as_int(float x) { return tex_bits_as<int>(x); }
static inline float __uint_as_float(unsigned x) { return tex_bits_as<float>(x); }
static inline unsigned __float_as_uint(float x) { return tex_bits_as<unsigned>(x); }

static inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}

static inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}

/* ---- Atomics. Blocks run on several CPU threads at once. ---- */

template <class T, class F> static tex_unwatched T tex_atomically(T *place, F update) {
  T old, next;
  __atomic_load(place, &old, __ATOMIC_RELAXED);
  do next = update(old);
  while (!__atomic_compare_exchange(place, &old, &next, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}

#define tex_atomic(NAME, NEXT) \
  template <class T, class V> static inline T NAME(T *place, V x) { \
    return tex_atomically(place, [x](T old) { return T(NEXT); });         \
  }

tex_atomic(atomicAdd, old + x) tex_atomic(atomicExch, x) tex_atomic(atomicMin, x < old ? x : old)
tex_atomic(atomicMax, old < x ? x : old)

template <class T> static inline T atomicCAS(T *place, T expected, T x) {
  return tex_atomically(place, [=](T old) { return old == expected ? x : old; });
}

/* ---- cuda_fp16.h, for storage only. Not every compiler has _Float16. ---- */

struct half {
  unsigned short bits;
};

struct __align__(4) half2 {
  half x, y;
};

static inline float __half2float(half h) {
  const int size = h.bits & 0x7fff;
  const int rebias = size < 0x7c00 ? 127 - 15 : 255 - 31; /* infinity and NaN keep the top exponent */
  const float magnitude = size < 0x400 ? size * 0x1p-24f : __int_as_float((size << 13) + (rebias << 23));
  return h.bits & 0x8000 ? -magnitude : magnitude;
}

/* Rounds to nearest, and ties to even. */
static inline half __double2half(double x) {
  const double magnitude = fabs(x);
  const long long wide = tex_bits_as<long long>(magnitude) - ((1023LL - 15) << 52);
  const int size = x != x                ? 0x7fff
                   : magnitude >= 65520  ? 0x7c00
                   : magnitude < 0x1p-14 ? int(rint(magnitude * 0x1p24))
                                         : int((wide + (1LL << 41) - 1 + (wide >> 42 & 1)) >> 42);
  return {(unsigned short)(size | (tex_bits_as<long long>(x) < 0) << 15)};
}

static inline half __float2half(float x) { return __double2half(x); }
