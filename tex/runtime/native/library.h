/* Written by tex, for a library of format @FORMAT@. The library needs no Python, and nothing else of tex's.
 *
 * Each function comes twice. The typed one takes contiguous arrays in C order, and then the sizes that their shapes
 * depend on. The one named tex_call_... takes a tex_arg for each parameter, and finds the sizes from the shapes.
 * Both check their arguments and return 0, or else -1 with the reason in tex_last_error(). Any thread may call them.
 */
#ifndef TEX_FORMAT_@FORMAT@
#define TEX_FORMAT_@FORMAT@
#include <stdbool.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif

@RECORD@
enum {
@DTYPES@
};

/* A contiguous array. Set its strides afterwards if it has others. */
static inline tex_arg tex_array(const void *data, int dtype, int ndim, const int64_t *shape) {
  tex_arg array = {{(void *)data}, dtype, ndim, 1, 0, 0, 0, {0}, {0}};
  uint64_t stride = (uint64_t)(dtype & 255) / 8;
  for (int d = ndim < 16 ? ndim : 16; d-- > 0; stride *= (uint64_t)shape[d]) {
    array.shape[d] = shape[d];
    array.strides[d] = (int64_t)stride;
  }
  return array;
}

static inline tex_arg tex_integer(int64_t value) {
  tex_arg scalar = tex_array(0, TEX_INT64, -1, 0);
  scalar.integer = value;
  return scalar;
}

static inline tex_arg tex_real(double value) {
  tex_arg scalar = tex_array(0, TEX_FLOAT64, -1, 0);
  scalar.real = value;
  return scalar;
}

/* Why this thread's last call failed. */
const char *tex_last_error(void);
/* The size of the thread pool, before the first call. The default is TEX_NUM_THREADS, or one for each processor. */
void tex_set_threads(int threads);
/* What tir.call_packed calls. It returns 0 for success, and sets *result, if there is one, as result->dtype asks. */
void tex_set_packed_handler(int (*handler)(const char *name, const tex_arg *args, int count, tex_arg *result));

#ifdef __cplusplus
}
#endif
#endif

#ifndef TEX_FUNCTIONS_@GUARD@
#define TEX_FUNCTIONS_@GUARD@
#ifdef __cplusplus
extern "C" {
#endif

@FUNCTIONS@
#ifdef __cplusplus
}
#endif
#endif
