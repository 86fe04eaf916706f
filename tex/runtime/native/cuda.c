/* Launches on a real CUDA device, and their temporaries. In a C program, none of this starts.
 *
 * Whatever is rare is left to Python: loading a kernel, finding memory, and saying what is wrong.
 * backends/cuda/launcher.py is that side, and fills in these structures.
 */

enum { TENSOR_MAP = 0, WIDEST_COPY = 16, MOST_TEMPORARIES = 64 };

typedef struct {
  void *builds[2];           /* for arrays that start just anywhere, and for aligned ones; NULL until it is loaded */
  const int64_t *alignments; /* of each parameter, or TENSOR_MAP */
  int64_t parameters, tensor_maps, static_shared;
} cuda_kernel;

typedef struct {
  void *address;
  int64_t bytes, asked, is_spare;
} cuda_temporary;

/* A stream's work runs in order, so a temporary can be handed out again as soon as it is released. */
typedef struct {
  void *context, *stream;
  int64_t most[6], most_threads, most_shared; /* the first are for the grid and the block */
  int64_t room, count;                        /* for temporaries, and of them */
  cuda_temporary temporaries[MOST_TEMPORARIES];
} cuda_launcher;

typedef struct {
  int (*get_context)(void **context);
  int (*push_context)(void *context);
  int (*pop_context)(void **context);
  int (*is_capturing)(void *stream, int *status);
  int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                unsigned block_z, unsigned shared, void *stream, const void *const *args, void **extra);
  int (*encode_tiled)(void *map, int type, uint32_t rank, const void *address, const int64_t *shape, const int64_t *strides,
                      const int32_t *box, const int32_t *steps, int interleave, int swizzle, int promotion, int fill);
  /* The rest are Python's. */
  int (*prepare)(int kernel, const int64_t *sizes, const void *const *args); /* refuses a launch, or loads its build */
  int (*report)(int kernel, const char *function, int status);
  void *(*take)(const char *name, int64_t bytes);
  void (*give_back)(void *memory);
} cuda_functions;

static cuda_functions cuda;

PUBLIC void tex_python_cuda_start(const cuda_functions *functions) { cuda = *functions; }

static _Thread_local struct cuda_call {
  cuda_launcher *launcher;
  const cuda_kernel *kernels;
} running;

/* ---- Temporaries ---- */

static pthread_mutex_t temporaries_lock = PTHREAD_MUTEX_INITIALIZER;

static void *cuda_allocate(const char *name, int64_t bytes) {
  cuda_launcher *launcher = running.launcher;
  cuda_temporary *best = NULL;
  void *address = NULL;
  pthread_mutex_lock(&temporaries_lock);
  for (cuda_temporary *t = launcher->temporaries; t < launcher->temporaries + launcher->count; ++t)
    if (t->is_spare && t->bytes >= bytes && (!best || t->bytes < best->bytes)) best = t;
  if (best) best->is_spare = 0, count_scratch(best->asked = bytes), address = best->address;
  pthread_mutex_unlock(&temporaries_lock);
  if (address || !(address = cuda.take(name, bytes))) return address;
  pthread_mutex_lock(&temporaries_lock);
  if (launcher->count < launcher->room) {
    launcher->temporaries[launcher->count++] = (cuda_temporary){address, bytes, bytes, 0};
    count_scratch(bytes);
  }
  pthread_mutex_unlock(&temporaries_lock);
  return address;
}

static void cuda_release(void *address) {
  cuda_launcher *launcher = running.launcher;
  pthread_mutex_lock(&temporaries_lock);
  for (cuda_temporary *t = launcher->temporaries; t < launcher->temporaries + launcher->count; ++t)
    if (t->address == address) t->is_spare = 1, count_scratch(-t->asked), address = NULL;
  pthread_mutex_unlock(&temporaries_lock);
  if (address) cuda.give_back(address);
}

/* Takes a spare temporary away from a launcher, or returns 0 if it has none. */
PUBLIC uintptr_t tex_python_cuda_evict(cuda_launcher *launcher) {
  void *address = NULL;
  pthread_mutex_lock(&temporaries_lock);
  for (cuda_temporary *t = launcher->temporaries; !address && t < launcher->temporaries + launcher->count; ++t)
    if (t->is_spare) address = t->address, *t = launcher->temporaries[--launcher->count];
  pthread_mutex_unlock(&temporaries_lock);
  return (uintptr_t)address;
}

/* ---- Launches ---- */

/* Nonzero if the launcher's context had to be pushed. If that fails, so does the next call of the driver. */
static int enter_context(const cuda_launcher *launcher) {
  void *current = NULL;
  cuda.get_context(&current);
  return current != launcher->context && !cuda.push_context(launcher->context);
}

static void leave_context(int was_pushed) {
  void *popped;
  if (was_pushed) cuda.pop_context(&popped);
}

static int is_within_limits(const cuda_launcher *launcher, const cuda_kernel *kernel, const int64_t sizes[7]) {
  for (int d = 0; d < 6; ++d)
    if (sizes[d] > launcher->most[d]) return 0;
  return sizes[3] * sizes[4] * sizes[5] <= launcher->most_threads && sizes[6] + kernel->static_shared <= launcher->most_shared;
}

static int suits_copy_engine(const tex_tensor_map *tensor) {
  int64_t bits = (int64_t)(uintptr_t)tensor->address;
  for (int d = 0; d < tensor->rank; ++d) {
    if (tensor->shape[d] < 1 || tensor->shape[d] > INT32_MAX) return 0;
    if (d) bits |= tensor->strides[d];
  }
  return bits % WIDEST_COPY == 0;
}

/* The largest alignment that an argument lacks, or 0. */
static int64_t missed_alignment(const cuda_kernel *kernel, const void *const args[]) {
  int64_t missed = 0;
  for (int n = 0; n < kernel->parameters; ++n) {
    const int64_t wanted = kernel->alignments[n];
    if (wanted == TENSOR_MAP && missed < WIDEST_COPY && !suits_copy_engine(args[n])) missed = WIDEST_COPY;
    if (wanted > 1 && missed < wanted && *(const uint64_t *)args[n] % wanted) missed = wanted;
  }
  return missed;
}

typedef struct { _Alignas(128) char opaque[128]; } encoded_map; /* a CUtensorMap */

static int encode_map(encoded_map *map, const tex_tensor_map *tensor) {
  enum { NO_INTERLEAVE = 0, SWIZZLE_128B = 3, PROMOTION_128B = 2, ZERO_FILL = 0 };
  static const int32_t steps[] = {1, 1, 1, 1, 1};
  const int type = tensor->itemsize / 2; /* CU_TENSOR_MAP_DATA_TYPE_UINT8, 16, 32 and 64 are 0, 1, 2 and 4 */
  return cuda.encode_tiled(map, type, tensor->rank, tensor->address, tensor->shape, tensor->strides + 1, tensor->box, steps,
                           NO_INTERLEAVE, SWIZZLE_128B, PROMOTION_128B, ZERO_FILL);
}

static int cuda_launch(int number, const int64_t sizes[7], const void *const args[]) {
  const cuda_launcher *launcher = running.launcher;
  const cuda_kernel *kernel = &running.kernels[number];
  for (int d = 0; d < 6; ++d)
    if (sizes[d] <= 0) return 0;
  const int64_t missed = missed_alignment(kernel, args);
  const int is_ready = kernel->builds[!missed] && missed <= WIDEST_COPY && is_within_limits(launcher, kernel, sizes);
  if (!is_ready && cuda.prepare(number, sizes, args)) return -1;

  encoded_map maps[kernel->tensor_maps + 1], *map = maps;
  const void *given[kernel->parameters + 1];
  const char *function = "cuTensorMapEncodeTiled";
  const int was_pushed = enter_context(launcher);
  int status = 0;
  for (int n = 0; n < kernel->parameters && !status; ++n) {
    given[n] = args[n];
    if (kernel->alignments[n] == TENSOR_MAP && !missed) status = encode_map(map, args[n]), given[n] = map++;
  }
  if (!status) {
    function = "cuLaunchKernel";
    status = cuda.launch(kernel->builds[!missed], sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6],
                         launcher->stream, given, NULL);
  }
  leave_context(was_pushed);
  return status ? cuda.report(number, function, status) : 0;
}

/* Other threads would not know the call that is running. */
static int run_alone(tex_task task, const void *closure, int64_t extent) { return extent > 0 ? task(closure, 0, extent) : 0; }

PUBLIC int tex_python_cuda_call(cuda_launcher *launcher, const cuda_kernel *kernels, tex_entry entry, const tex_arg *args, int count) {
  static const tex_runtime services = {check, fail, run_alone, cuda_allocate, cuda_release, cuda_launch, call};
  const struct cuda_call outer = running; /* a packed function may make calls of its own */
  running = (struct cuda_call){launcher, kernels};
  const int failed = entry(&services, args, count);
  running = outer;
  return failed;
}

/* Errs towards yes. */
PUBLIC int tex_python_cuda_is_capturing(const cuda_launcher *launcher, uintptr_t stream) {
  const int was_pushed = enter_context(launcher);
  int status = 0;
  const int failed = cuda.is_capturing((void *)stream, &status);
  leave_context(was_pushed);
  return failed || status;
}
