/* What Python uses of a library of format 1. Every later release must load it, so never change this folder. */

/* How a host calls generated code. Every generated file repeats these lines, so that it stands alone. */
#include <stdint.h>

typedef struct {            /* an array, or a scalar if ndim is -1 */
  union { void *data; int64_t integer; double real; };
  int32_t dtype, ndim;      /* dtype is 256 * DLPack's type code + bits */
  int16_t device, device_id, read_only, unused;
  int64_t shape[16], strides[16]; /* strides are in bytes */
} tex_arg;
enum { TEX_TEXT = 3 * 256 + 8, TEX_HANDLE = 3 * 256 + 64 }; /* scalars whose data is a C string, or any pointer */

typedef struct {
  const char *name;
  int32_t dtype, ndim, flags;
  int32_t in_place;         /* the position of the output that may be this very array, or -1 */
} tex_param;
enum { TEX_OUTPUT = 1, TEX_STRIDED = 2 };

typedef int (*tex_task)(const void *closure, int64_t begin, int64_t end);
typedef struct {            /* a nonzero result is a failure, except TEX_STRIDED from check */
  int (*check)(const tex_param *params, int expected, int device, const tex_arg *args, int given);
  int (*fail)(const char *format, ...);
  int (*parallel_for)(tex_task task, const void *closure, int64_t extent);
  void *(*allocate)(const char *name, int64_t bytes);
  void (*release)(void *memory);
  int (*launch)(int kernel, const int64_t grid_block_shared[7], const void *const args[]);
  int (*call)(const char *name, const tex_arg *args, int count, tex_arg *result);
} tex_runtime;

static void on_cpu_task(float *B, const float *restrict T, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    B[i] = T[i] + 1.0f;
  }
}

typedef struct {
  float *B;
  const float *T;
} on_cpu_task_args;

static int on_cpu_task_share(const void *closure, int64_t begin, int64_t end) {
  const on_cpu_task_args *args = closure;
  on_cpu_task(args->B, args->T, begin, end);
  return 0;
}

static int on_cpu_compute(const tex_runtime *runtime, const float *A, float *B) {
  float T[77] __attribute__((aligned(64)));
  for (int64_t i = 0; i < 77; ++i) {
    T[i] = A[i] * 2.0f;
  }
  if (runtime->parallel_for(on_cpu_task_share, &(on_cpu_task_args){B, T}, 77)) return -1;
  return 0;
}

int tex_call_on_cpu(const tex_runtime *runtime, const tex_arg *args, int count) {
  static const tex_param params[] = {
    {"A", 0x220, 1, 0, 1},  // float32
    {"B", 0x220, 1, TEX_OUTPUT, -1},  // float32
  };
  const int layout = runtime->check(params, 2, 1, args, count);
  if (layout < 0) return layout;
  if (args[0].shape[0] != 77)
    return runtime->fail("argument A must have shape [77], so its dimension 0 must be 77, but it is %lld",
        (long long)args[0].shape[0]);
  if (args[1].shape[0] != 77)
    return runtime->fail("argument B must have shape [77], so its dimension 0 must be 77, but it is %lld",
        (long long)args[1].shape[0]);
  return on_cpu_compute(runtime, args[0].data, args[1].data);
}

static int on_gpu_compute(const tex_runtime *runtime, const float *A, float *B) {
  // on_gpu_kernel: the grid, the block, and the bytes of dynamic shared memory
  if (runtime->launch(0, (const int64_t[]){1, 1, 1, 77, 1, 1, 0},
      (const void *const[]){&A, &B})) return -1;
  return 0;
}

int tex_call_on_gpu(const tex_runtime *runtime, const tex_arg *args, int count) {
  static const tex_param params[] = {
    {"A", 0x220, 1, 0, 1},  // float32
    {"B", 0x220, 1, TEX_OUTPUT, -1},  // float32
  };
  const int layout = runtime->check(params, 2, 2, args, count);
  if (layout < 0) return layout;
  if (args[0].shape[0] != 77)
    return runtime->fail("argument A must have shape [77], so its dimension 0 must be 77, but it is %lld",
        (long long)args[0].shape[0]);
  if (args[1].shape[0] != 77)
    return runtime->fail("argument B must have shape [77], so its dimension 0 must be 77, but it is %lld",
        (long long)args[1].shape[0]);
  return on_gpu_compute(runtime, args[0].data, args[1].data);
}

const char manifest[] =
    "tex-manifest 1 0d6e643eb04524ff40981757d24b0b5e578dc8928c15a7350b5d4519aa82d5f1 {\"machine\":\"x86_"
    "64\",\"runtime\":\"none\",\"functions\":[{\"entry\":{\"name\":\"on_cpu\",\"symbol\":\"tex_call_on_cpu\",\"signatur"
    "e\":\"on_cpu(A: float32[77], B: float32[77])\",\"parameters\":[\"A\",\"B\"],\"device\":\"cpu\",\"device_code_i"
    "d\":\"\",\"checked_reads\":[]},\"instruction_sets\":[\"sse\"],\"device_code\":null},{\"entry\":{\"name\":\"on_gp"
    "u\",\"symbol\":\"tex_call_on_gpu\",\"signature\":\"on_gpu(A: float32[77], B: float32[77])\",\"parameters\":"
    "[\"A\",\"B\"],\"device\":\"cuda\",\"device_code_id\":\"53183fdcd5508761\",\"checked_reads\":[]},\"instruction_s"
    "ets\":[\"sse\"],\"device_code\":null}]}";
