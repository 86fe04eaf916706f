/* What the lanes of a warp do together. It follows vocabulary.h. */

static inline unsigned tex_thread_number() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

/* ---- Barriers and shuffles. All the lanes of a warp must make them, whatever the mask. ---- */

static inline void __syncwarp(unsigned = ~0u, int line = __builtin_LINE()) {
  const tex_turn turn(line);
  tex_running->sync_warp(tex_running, warpSize);
}

/* The value of lane `source` of this thread's group of `width`, or its own if there is no such lane. */
template <class T> static inline T tex_shuffle(T value, int source, int width, int line) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  const unsigned own = tex_thread_number();
  const unsigned thread = source >= 0 && source < width ? own - own % width + source : own;
  const tex_turn turn(line);
  return tex_bits_as<T>(tex_running->shuffle(tex_running, warpSize, bits, thread));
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
