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

typedef struct {            /* a kernel's argument for the copy engine; the innermost dimension comes first */
  const void *address;
  int32_t itemsize, rank;
  int64_t shape[5], strides[5]; /* strides are in bytes, and the first is itemsize */
  int32_t box[5];
  char unused[12];          /* to the 128 bytes of the CUtensorMap that a launch makes of it */
} tex_tensor_map;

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
