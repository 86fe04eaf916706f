/* What the lanes of a warp do together, and copies that run in the background. It follows emulator.h. */

/* ---- Shuffles. All the lanes of a warp must make them, whatever the mask. ---- */

static thread_local unsigned long long tex_lanes[1024];

static inline unsigned tex_thread_number() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

static tex_unwatched __attribute__((noinline)) unsigned long long tex_exchange(unsigned long long bits, unsigned source,
                                                                               int line) {
  const tex_dim3 own = threadIdx;
  tex_lanes[tex_thread_number()] = bits;
  tex_running->barrier(tex_running, line, warpSize);
  bits = tex_lanes[source];
  tex_running->barrier(tex_running, line, warpSize);
  threadIdx = own;
  return bits;
}

/* The value of lane `source` of this thread's group of `width`, or its own if there is no such lane. */
template <class T> static inline T tex_shuffle(T value, int source, int width, int line) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  const unsigned own = tex_thread_number();
  return tex_bits_as<T>(tex_exchange(bits, source >= 0 && source < width ? own - own % width + source : own, line));
}

#define tex_shuffles(NAME, SOURCE)                                                                          \
  template <class T> static inline T NAME(T x, int n, int width = warpSize, int line = __builtin_LINE()) {  \
    const int lane = tex_thread_number() % width;                                                           \
    return tex_shuffle(x, SOURCE, width, line);                                                             \
  }                                                                                                         \
  template <class T>                                                                                        \
  static inline T NAME##_sync(unsigned, T x, int n, int width = warpSize, int line = __builtin_LINE()) {    \
    return NAME(x, n, width, line);                                                                         \
  }

tex_shuffles(__shfl, n % width) tex_shuffles(__shfl_down, lane + n) tex_shuffles(__shfl_up, lane - n)
tex_shuffles(__shfl_xor, lane ^ n)

/* ---- cp.async. A copy lands as late as it may, so that a missing wait shows. ---- */

enum { TEX_PENDING_COPIES = 64 };
struct tex_copies {
  int count;
  struct {
    void *to;
    const void *from;
    int bytes;
  } pending[TEX_PENDING_COPIES];
};

static tex_unwatched tex_copies &tex_own_copies() {
  static thread_local tex_copies *all = (tex_copies *)__builtin_calloc(1024, sizeof *all);
  return all[tex_thread_number()];
}

static inline void tex_finish_copies() {
  tex_copies &own = tex_own_copies();
  for (int i = 0; i < own.count; ++i) __builtin_memcpy(own.pending[i].to, own.pending[i].from, own.pending[i].bytes);
  own.count = 0;
}

static inline void tex_start_copy(void *to, const void *from, int bytes) {
  tex_copies &own = tex_own_copies();
  if (own.count == TEX_PENDING_COPIES) tex_finish_copies();
  own.pending[own.count++] = {to, from, bytes};
}

/* ---- mma.h. Lane 0 holds all of a fragment, and does all the work. ---- */

struct __nv_bfloat16 {
  unsigned short bits;
};

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
enum layout_t { mem_row_major, mem_col_major };
struct row_major { static const layout_t order = mem_row_major; };
struct col_major { static const layout_t order = mem_col_major; };

template <class T> static inline T widened(T x) { return x; }
static inline int widened(signed char x) { return x; }
static inline int widened(unsigned char x) { return x; }
static inline float widened(half x) { return __half2float(x); }
static inline float widened(__nv_bfloat16 x) { return __int_as_float(x.bits << 16); }

template <class T, class V> static inline T narrowed(V x) {
  if constexpr (__is_same(T, half)) return __float2half(x);
  else return x;
}

template <class Use, int m, int n, int k, class T, class Layout = void> struct fragment {
  static const int rows = __is_same(Use, matrix_b) ? k : m, columns = __is_same(Use, matrix_a) ? k : n;
  typedef T element;
  typedef Layout layout;
  decltype(widened(T())) at[rows][columns];
};

#define tex_each_element(f)                  \
  if (tex_thread_number() % warpSize == 0)   \
    for (int i = 0; i < f.rows; ++i)         \
      for (int j = 0; j < f.columns; ++j)

template <class F> static void load_matrix_sync(F &f, const typename F::element *p, unsigned stride, layout_t order) {
  tex_each_element(f) f.at[i][j] = widened(p[order == mem_row_major ? i * stride + j : j * stride + i]);
}

template <class F> static void load_matrix_sync(F &f, const typename F::element *p, unsigned stride) {
  load_matrix_sync(f, p, stride, F::layout::order);
}

template <class F> static void store_matrix_sync(typename F::element *p, const F &f, unsigned stride, layout_t order) {
  tex_each_element(f) p[order == mem_row_major ? i * stride + j : j * stride + i] = narrowed<typename F::element>(f.at[i][j]);
}

template <class F> static void fill_fragment(F &f, typename F::element x) { tex_each_element(f) f.at[i][j] = widened(x); }

template <class D, class A, class B, class C> static void mma_sync(D &d, const A &a, const B &b, const C &c) {
  if (tex_thread_number() % warpSize) return;
  C sums = c;
  for (int i = 0; i < d.rows; ++i)
    for (int k = 0; k < a.columns; ++k)
      for (int j = 0; j < d.columns; ++j) sums.at[i][j] += a.at[i][k] * b.at[k][j];
  tex_each_element(d) d.at[i][j] = widened(narrowed<typename D::element>(sums.at[i][j]));
}

}  // namespace nvcuda::wmma
