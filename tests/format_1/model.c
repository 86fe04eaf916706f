/* What Python uses of a whole model's library of format 1, which adds [1, 2, 3] to its input. */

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

int tex_b148e5329bba_0(const tex_runtime *runtime, const tex_arg *args, int count) {
  static const tex_param params[] = {{"in0", 0x220, 1, 0, 2}, {"in1", 0x220, 1, 0, 2}, {"t0", 0x220, 1, TEX_OUTPUT, -1}};
  if (runtime->check(params, 3, 1, args, count) < 0) return -1;
  for (int i = 0; i < 3; ++i) ((float *)args[2].data)[i] = ((float *)args[0].data)[i] + ((float *)args[1].data)[i];
  return 0;
}

const struct {
  char mark[64];
  float values[16];
} weights = {"tex-weights c928c525948704dabadff0bf2463d416f53b759ad29b8178e695", {1, 2, 3}};

const char manifest[] =
    "tex-manifest 1 1fac1f5c62696d79c781dbc9492b480a864c861fa3badc1773e259d73613a2f7 {\"machine\""
    ":\"x86_64\",\"runtime\":\"none\",\"functions\":[{\"entry\":{\"name\":\"kernel0_add_0a2facc1\",\"symbol\":\""
    "tex_b148e5329bba_0\",\"signature\":\"kernel0_add_0a2facc1(in0: float32[3], in1: float32[3], t0"
    ": float32[3])\",\"parameters\":[\"in0\",\"in1\",\"t0\"],\"device\":\"cpu\",\"device_code_id\":\"\",\"checked"
    "_reads\":[]},\"instruction_sets\":[\"sse\"],\"device_code\":null}]}";

const char model_manifest[] =
    "tex-manifest 1 b273f6fa6e7be750d7a3a38586dedb1635d94367d4b5e0c9584ee1927cfd0890 {\"model\":\""
    "{\\\"tex_graph\\\": 1, \\\"name\\\": \\\"add\\\", \\\"device\\\": \\\"cpu\\\", \\\"values\\\": [[\\\"x\\\", [3], \\\"flo"
    "at32\\\", null], [\\\"p0\\\", [3], \\\"float32\\\", null], [\\\"T_add\\\", [3], \\\"float32\\\", null]], \\\"i"
    "nputs\\\": [0], \\\"params\\\": [1], \\\"outputs\\\": [2], \\\"steps\\\": [[\\\"kernel0_add_0a2facc1\\\", [0"
    ", 1, 2]]], \\\"folded\\\": {\\\"w\\\": \\\"int64 2bcb8d87\\\"}}\",\"weights\":\"c928c525948704dabadff0bf24"
    "63d416f53b759ad29b8178e695532572854f2c\",\"bytes\":64}";
