/* The checks that every call makes on its arguments, and the message that a failure leaves. After a "; " it says
 * how to fix that. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Every exported library holds this runtime. Those in one program then share the first one's, with its pool. */
#define PUBLIC __attribute__((weak))

enum { INT_CODE = 0, UINT_CODE = 1, FLOAT_CODE = 2, BFLOAT_CODE = 4, BOOL_CODE = 6 };
enum { CPU = 1, CUDA = 2, OPENCL = 4, ROCM = 10, HLSL = 12 };

enum { OTHER_CAUSE, OUT_OF_MEMORY, SHARED_ARGUMENTS, WRONG_DTYPE, WRONG_COUNT }; /* as in call/function.py */

typedef struct {
  int cause;
  char message[2048];
} failure;

static _Thread_local failure last_failure;

PUBLIC const char *tex_last_error(void) { return last_failure.message; }

PUBLIC int tex_last_cause(void) { return last_failure.cause; }

static int fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_failure.message, sizeof last_failure.message, format, values);
  va_end(values);
  last_failure.cause = OTHER_CAUSE;
  return -1;
}

/* Names the cause of the failure that `fail` has just described. */
static int caused_by(int cause, int status) {
  last_failure.cause = cause;
  return status;
}

typedef struct { char text[16]; } type_name;

static type_name name_of(int dtype) {
  type_name name = {"bool"};
  int code = dtype >> 8;
  const char *kind = code == INT_CODE ? "int" : code == UINT_CODE ? "uint" : code == BFLOAT_CODE ? "bfloat" : "float";
  if (code != BOOL_CODE) snprintf(name.text, sizeof name, "%s%d", kind, dtype & 255);
  return name;
}

static const char *device_name(int device) {
  return device == CPU ? "cpu" : device == CUDA ? "cuda" : device == ROCM ? "rocm" : device == HLSL ? "hlsl" : "opencl";
}

static int64_t itemsize(const tex_arg *array) { return (array->dtype & 255) / 8; }

static int is_empty(const tex_arg *array) {
  for (int d = 0; d < array->ndim; ++d)
    if (array->shape[d] == 0) return 1;
  return 0;
}

static int is_compact(const tex_arg *array) {
  int64_t expected = itemsize(array);
  for (int d = array->ndim; d--; expected *= array->shape[d])
    if (array->shape[d] != 1 && array->strides[d] != expected) return 0;
  return 1;
}

static int is_aligned(const tex_arg *array) {
  int64_t bits = (int64_t)(uintptr_t)array->data;
  for (int d = 0; d < array->ndim; ++d)
    if (array->shape[d] != 1) bits |= array->strides[d];
  return (bits & (itemsize(array) - 1)) == 0;
}

/* Errs towards yes, but not for slices and transposes: there each stride steps past all that the smaller ones reach. */
static int may_overlap_itself(const tex_arg *array) {
  for (int d = 0; d < array->ndim; ++d) {
    int64_t step = llabs(array->strides[d]), reach = itemsize(array);
    for (int other = 0; other < array->ndim; ++other)
      if (other != d && llabs(array->strides[other]) <= step) reach += (array->shape[other] - 1) * llabs(array->strides[other]);
    if (array->shape[d] > 1 && step < reach) return 1;
  }
  return 0;
}

static int check_scalar(const tex_param *param, const tex_arg *arg) {
  int code = param->dtype >> 8, bits = code == BOOL_CODE ? 1 : param->dtype & 255;
  if (arg->ndim >= 0)
    return fail("argument %s must be a scalar of type %s, but an array was given", param->name, name_of(param->dtype).text);
  if (code == FLOAT_CODE || code == BFLOAT_CODE) return 0;
  if (arg->dtype >> 8 == FLOAT_CODE)
    return fail("argument %s must be of type %s, but the float %g was given", param->name, name_of(param->dtype).text, arg->real);
  int negative = arg->dtype >> 8 == INT_CODE && arg->integer < 0;
  uint64_t magnitude = negative ? ~(uint64_t)arg->integer : (uint64_t)arg->integer;
  if (code == INT_CODE ? magnitude >> (bits - 1) : negative || (bits < 64 && magnitude >> bits))
    return fail("argument %s must be of type %s, which cannot hold %s%llu", param->name, name_of(param->dtype).text,
                negative ? "-" : "", (unsigned long long)magnitude + negative);
  return 0;
}

/* Returns 0 for a compact array, TEX_STRIDED for another that the parameter accepts, or a failure. */
static int check_array(const tex_param *param, const tex_arg *arg, int device) {
  if (arg->ndim < 0) return fail("argument %s must be an array, but a scalar was given", param->name);
  int is_bits = param->dtype >> 8 == BFLOAT_CODE && arg->dtype == UINT_CODE * 256 + 16; /* as NumPy holds a bfloat16 */
  if (arg->dtype != param->dtype && !is_bits)
    return caused_by(WRONG_DTYPE, fail("argument %s must have dtype %s, but it has %s", param->name,
                                       name_of(param->dtype).text, name_of(arg->dtype).text));
  if (arg->ndim != param->ndim)
    return fail("argument %s must have %d dimension(s), but it has %d", param->name, param->ndim, arg->ndim);
  if (arg->device != device)
    return fail("argument %s is on %s(%d), but the function was built for %s; copy it with tex.nd.array(x, tex.%s())",
                param->name, device_name(arg->device), arg->device_id, device_name(device), device_name(device));
  if (param->flags & TEX_OUTPUT && arg->read_only)
    return fail("argument %s is an output, but it is read-only; pass a writable array", param->name);
  for (int d = 0; d < arg->ndim; ++d)
    if (arg->shape[d] < 0) return fail("argument %s has the negative extent %lld", param->name, (long long)arg->shape[d]);
  if (is_empty(arg)) return 0;
  if (!arg->data) return fail("argument %s is a null pointer", param->name);
  if (!is_aligned(arg)) return fail("argument %s is not aligned to the size of its elements; pass a copy", param->name);
  if (is_compact(arg)) return 0;
  if (!(param->flags & TEX_STRIDED))
    return fail("argument %s must be contiguous in C order, but it has other strides; pass a contiguous copy", param->name);
  for (int d = 0; d < arg->ndim; ++d)
    if (param->flags & TEX_OUTPUT && arg->shape[d] > 1 && arg->strides[d] == 0)
      return fail("argument %s is an output, but it is broadcast along dimension %d; pass a contiguous array", param->name, d);
  if (param->flags & TEX_OUTPUT && may_overlap_itself(arg))
    return fail("argument %s is an output, but its strides let its elements overlap; pass a contiguous array", param->name);
  return TEX_STRIDED;
}

static void find_span(const tex_arg *array, intptr_t *begin, intptr_t *end) {
  *begin = (intptr_t)array->data;
  *end = *begin + itemsize(array);
  for (int d = 0; d < array->ndim; ++d) *(array->strides[d] < 0 ? begin : end) += (array->shape[d] - 1) * array->strides[d];
}

/* Errs towards yes: two views that interleave without sharing an element count as overlapping. */
static int may_overlap(const tex_arg *a, const tex_arg *b) {
  if (a->ndim < 0 || b->ndim < 0 || is_empty(a) || is_empty(b)) return 0;
  if (a->device == OPENCL || a->device == HLSL) return a->data == b->data; /* a handle, not an address */
  intptr_t a_begin, a_end, b_begin, b_end;
  find_span(a, &a_begin, &a_end);
  find_span(b, &b_begin, &b_end);
  return a_begin < b_end && b_begin < a_end;
}

static int is_same_view(const tex_arg *a, const tex_arg *b) {
  if (a->data != b->data || a->dtype != b->dtype || a->ndim != b->ndim) return 0;
  for (int d = 0; d < a->ndim; ++d)
    if (a->shape[d] != b->shape[d] || (a->shape[d] != 1 && a->strides[d] != b->strides[d])) return 0;
  return 1;
}

static int check(const tex_param *params, int expected, int device, const tex_arg *args, int given) {
  if (given != expected) return caused_by(WRONG_COUNT, fail("%d argument(s) are needed, but %d were given", expected, given));
  int layout = 0, first = -1;
  for (int i = 0; i < given; ++i) {
    int verdict = params[i].ndim < 0 ? check_scalar(&params[i], &args[i]) : check_array(&params[i], &args[i], device);
    if (verdict < 0) return verdict;
    layout |= verdict;
    if (params[i].ndim < 0) continue;
    if (first < 0) first = i;
    if (args[i].device_id != args[first].device_id)
      return fail("argument %s is on device %d, but %s is on device %d; copy both to one device", params[i].name,
                  args[i].device_id, params[first].name, args[first].device_id);
  }
  for (int out = 0; out < given; ++out)
    for (int i = 0; params[out].flags & TEX_OUTPUT && i < given; ++i)
      if (i != out && may_overlap(&args[i], &args[out]) && !(params[i].in_place == out && is_same_view(&args[i], &args[out])))
        return caused_by(SHARED_ARGUMENTS,
                         fail("arguments %s and %s share memory, so writing %s could change values that are still needed; "
                              "give it an array of its own", params[i].name, params[out].name, params[out].name));
  return layout;
}
