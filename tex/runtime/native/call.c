/* The services that a call is given, and the ways in from Python. */

typedef int (*tex_entry)(const tex_runtime *runtime, const tex_arg *args, int count);

static int (*packed_handler)(const char *name, const tex_arg *args, int count, tex_arg *result);

PUBLIC void tex_set_packed_handler(int (*handler)(const char *, const tex_arg *, int, tex_arg *)) { packed_handler = handler; }

static int call(const char *name, const tex_arg *args, int count, tex_arg *result) {
  if (!packed_handler) return fail("the packed function %s is not in this library; supply it with tex_set_packed_handler", name);
  guard *g = lift_guard();
  const int failed = packed_handler(name, args, count, result);
  set_guard(g);
  return failed ? fail("the packed function %s failed", name) : 0;
}

static const tex_runtime cpu_runtime = {check, fail, tex_parallel_for, allocate, release, NULL, call};
static tex_runtime device_runtime = {check, fail, tex_parallel_for, NULL, NULL, NULL, call};

/* From here on, threads run this library's code between calls too, so it must never be unloaded. */
static void start(void) {
  Dl_info self;
  if (dladdr(&cpu_runtime, &self)) dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  create_key();
  create_watch();
  create_pool();
}

/* The runtime starts at its first use, so a library that is given another's services costs nothing. */
PUBLIC const tex_runtime *tex_cpu_runtime(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start);
  return &cpu_runtime;
}

/* Code for a device keeps its temporaries there and launches kernels, through functions that the host supplies. */
PUBLIC const tex_runtime *tex_device_runtime(void *(*device_allocate)(const char *, int64_t), void (*device_release)(void *),
                                      int (*launch)(int, const int64_t *, const void *const *)) {
  device_runtime.allocate = device_allocate;
  device_runtime.release = device_release;
  device_runtime.launch = launch;
  return &device_runtime;
}

typedef struct {
  tex_entry entry;
  const tex_arg *args;
  int count;
} kernel_call;

static int repeat(const void *closure, int64_t begin, int64_t end) {
  const kernel_call *c = closure;
  for (; begin < end; ++begin)
    if (look_for_signals() || c->entry(&cpu_runtime, c->args, c->count)) return -1;
  return 0;
}

/* The seconds that `number` calls take on the CPU, or -1 if one fails. */
PUBLIC double tex_time(tex_entry entry, const tex_arg *args, int count, int64_t number) {
  const double start = now();
  return guarded(repeat, &(kernel_call){entry, args, count}, 0, number, entry, NULL) ? -1 : now() - start;
}

/* One call that Ctrl-C can end. */
PUBLIC int tex_python_call(tex_entry entry, const tex_arg *args, int count) {
  return guarded(repeat, &(kernel_call){entry, args, count}, 0, 1, entry, NULL);
}

/* Such calls, one after the other, up to the first that fails. It returns how many have succeeded.
 * For each, `code` has the function, the number of its arguments, and their rows in the `table`. */
PUBLIC int tex_python_steps(const uint64_t *code, int steps, const tex_arg *table) {
  for (int step = 0; step < steps; ++step) {
    const tex_entry entry = (tex_entry)*code++;
    const int count = (int)*code++;
    tex_arg args[count];
    for (int n = 0; n < count; ++n) args[n] = table[*code++];
    if (tex_python_call(entry, args, count)) return step;
  }
  return steps;
}

typedef struct {
  int (*function)(int count, void *params, void *ndims, void *shapes, void *dtypes, void *stream, void *extra);
  int count;
  void *params, *ndims, *shapes, *dtypes;
} operator_call;

static int run_operator(const void *closure, int64_t begin, int64_t end) {
  const operator_call *c = closure;
  return c->function(c->count, c->params, c->ndims, c->shapes, c->dtypes, NULL, NULL);
}

/* The same for a custom operator. */
PUBLIC int tex_python_call_operator(void *function, int count, void *params, void *ndims, void *shapes, void *dtypes) {
  return guarded(run_operator, &(operator_call){function, count, params, ndims, shapes, dtypes}, 0, 1, function, NULL);
}
