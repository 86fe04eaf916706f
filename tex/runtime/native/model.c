/* What the C function of an exported model needs: exact extents, and a loop over its steps. abi.h precedes this. */

const tex_runtime *tex_cpu_runtime(void);

/* The operators of deploy/extents.py. A result that does not fit sets *overflow, and a divisor of 0 gives 0. */
static int64_t add(int64_t a, int64_t b, int *overflow) { return *overflow |= __builtin_add_overflow(a, b, &a), a; }
static int64_t subtract(int64_t a, int64_t b, int *overflow) { return *overflow |= __builtin_sub_overflow(a, b, &a), a; }
static int64_t multiply(int64_t a, int64_t b, int *overflow) { return *overflow |= __builtin_mul_overflow(a, b, &a), a; }
static int64_t divide(int64_t a, int64_t b, int *overflow) { return b == -1 ? subtract(0, a, overflow) : b ? a / b : 0; }
static int64_t truncated_mod(int64_t a, int64_t b) { return b == -1 || !b ? 0 : a % b; }
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static int is_rounded_up(int64_t a, int64_t b) { return truncated_mod(a, b) && (a < 0) != (b < 0); }
static int64_t floor_divide(int64_t a, int64_t b, int *overflow) { return divide(a, b, overflow) - is_rounded_up(a, b); }
static int64_t floor_mod(int64_t a, int64_t b) { return truncated_mod(a, b) + (is_rounded_up(a, b) ? b : 0); }

enum { TEX_PORT, TEX_WEIGHT, TEX_PASSING, TEX_SIZE };

typedef struct {            /* an array of the model, or a size */
  const char *name;
  int home;
  int64_t place;            /* the number of its port, its offset in the weights, its storage, or its extent */
  int dtype, ndim;
  int shape[16];            /* as places among the extents */
} tex_value;

typedef struct {
  int (*function)(const tex_arg *args, int count);
  int count;
  const int *values;
} tex_step;

typedef struct {
  const tex_value *values;
  const tex_step *steps;
  int num_values, num_steps, num_storages;
  const char *weights;
} tex_model;

static int64_t bytes_of(const tex_value *value, const int64_t *extents) {
  int64_t bytes = (value->dtype & 255) / 8;
  for (int d = 0; d < value->ndim; ++d) bytes *= extents[value->shape[d]];
  return bytes;
}

/* Refuses sizes that no arrays can have. After this, no size in bytes and no stride can overflow. */
static int check_extents(const tex_model *model, const int64_t *extents, int overflow) {
  const tex_runtime *runtime = tex_cpu_runtime();
  if (overflow) return runtime->fail("the sizes are too large: an extent does not fit 64 bits");
  for (const tex_value *value = model->values; value < model->values + model->num_values; ++value) {
    int64_t elements = 1;
    for (int d = 0; d < value->ndim; ++d) {
      const int64_t extent = extents[value->shape[d]];
      if (extent < 0) return runtime->fail("%s would have the negative extent %lld", value->name, (long long)extent);
      elements = multiply(elements, most(extent, 1), &overflow);
    }
    if (overflow || elements >> 59) return runtime->fail("the sizes are too large: no memory can hold %s", value->name);
  }
  return 0;
}

static tex_arg record_of(const tex_value *value, const int64_t *extents, const void *data) {
  tex_arg arg = {{(void *)data}, value->dtype, value->ndim, 1};
  if (value->home == TEX_SIZE) arg.integer = extents[value->place];
  int64_t stride = (value->dtype & 255) / 8;
  for (int d = value->ndim; d-- > 0; stride *= arg.shape[d]) {
    arg.shape[d] = extents[value->shape[d]];
    arg.strides[d] = stride;
  }
  return arg;
}

static int run_model(const tex_model *model, const int64_t *extents, const void *const *ports) {
  const tex_runtime *runtime = tex_cpu_runtime();
  int64_t starts[model->num_storages + 1];
  __builtin_memset(starts, 0, sizeof starts);
  for (const tex_value *value = model->values; value < model->values + model->num_values; ++value)
    if (value->home == TEX_PASSING) starts[value->place + 1] = most(starts[value->place + 1], bytes_of(value, extents));
  int overflow = 0, failed = 0;
  for (int n = 1; n <= model->num_storages; ++n) starts[n] = add(starts[n - 1], (starts[n] + 63) & -64, &overflow);
  if (overflow || starts[model->num_storages] >> 62) return runtime->fail("the sizes are too large for any memory");
  char *memory = runtime->allocate("the model's memory", starts[model->num_storages]);
  if (!memory) return -1;
  for (const tex_step *step = model->steps; !failed && step < model->steps + model->num_steps; ++step) {
    tex_arg args[step->count];
    for (int n = 0; n < step->count; ++n) {
      const tex_value *value = &model->values[step->values[n]];
      const void *data = value->home == TEX_PORT ? ports[value->place]
          : value->home == TEX_WEIGHT ? model->weights + value->place
          : value->home == TEX_PASSING ? memory + starts[value->place] : 0;
      args[n] = record_of(value, extents, data);
    }
    failed = step->function(args, step->count);
  }
  runtime->release(memory);
  return failed ? -1 : 0;
}
