/* The services that a call is given, and the timing loop. */
#include <dlfcn.h>

typedef int (*tex_entry)(const tex_runtime *runtime, const tex_arg *args, int count);

static int (*packed_handler)(const char *name, const tex_arg *args, int count, tex_arg *result);

PUBLIC void tex_set_packed_handler(int (*handler)(const char *, const tex_arg *, int, tex_arg *)) { packed_handler = handler; }

static int call(const char *name, const tex_arg *args, int count, tex_arg *result) {
  if (!packed_handler) return fail("the packed function %s is not in this library; supply it with tex_set_packed_handler", name);
  return packed_handler(name, args, count, result) ? fail("the packed function %s failed", name) : 0;
}

static const tex_runtime cpu_runtime = {check, fail, tex_parallel_for, allocate, release, NULL, call};
static tex_runtime device_runtime = {check, fail, tex_parallel_for, NULL, NULL, NULL, call};

/* From here on, threads run this library's code between calls too, so it must never be unloaded. */
static void start(void) {
  Dl_info self;
  if (dladdr(&cpu_runtime, &self)) dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  create_key();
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

/* The seconds that `number` calls take on the CPU, or -1 if one fails. */
PUBLIC double tex_time(tex_entry entry, const tex_arg *args, int count, int64_t number) {
  double start = now();
  while (number--)
    if (entry(&cpu_runtime, args, count)) return -1;
  return now() - start;
}
