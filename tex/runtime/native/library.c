/* What the functions of an exported library share. They follow this text, and library.h and abi.h precede it. */

typedef int tex_variant(const tex_runtime *runtime, const tex_arg *args, int count);

const tex_runtime *tex_cpu_runtime(void);
int tex_processor_level(void);

static int tex_level;

__attribute__((constructor(101))) static void tex_pick(void) { tex_level = tex_processor_level(); }

static int tex_refuse(const tex_runtime *runtime, const char *function, const char *needed) {
  return runtime->fail("%s needs a processor with %s; for this one, export it with instruction_sets=[\"sse\", \"%s\"]",
                       function, needed, needed);
}

/* Code that checks its reads takes one more array, with a row for each: whether it faulted, and the index.
 * `reads` has a message and a place for each. */
static int tex_run_checked(tex_variant *entry, const tex_arg *args, int count, int expected, const char *const *reads,
                           int rows) {
  const tex_runtime *runtime = tex_cpu_runtime();
  if (count != expected) return runtime->fail("%d argument(s) are needed, but %d were given", expected, count);
  int64_t log[rows][2];
  tex_arg all[count + 1];
  __builtin_memset(log, 0, sizeof log);
  __builtin_memcpy(all, args, count * sizeof *args);
  all[count] = tex_array(log, TEX_INT64, 2, (const int64_t[]){rows, 2});
  if (entry(runtime, all, count + 1)) return -1;
  for (int row = 0; row < rows; ++row) {
    if (log[row][0] == 2) return runtime->fail("%s, at %s", reads[2 * row], reads[2 * row + 1]); /* an assertion */
    if (log[row][0]) return runtime->fail("%s %lld, at %s", reads[2 * row], (long long)log[row][1], reads[2 * row + 1]);
  }
  return 0;
}
