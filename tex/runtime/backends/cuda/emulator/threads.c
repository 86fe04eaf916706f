/* How the threads of a block take turns.
 *
 * Each runs until it must wait for others, and then hands over to the next that can run. The last to come to a meeting
 * does whatever they have met for, and hands back to the first. So a warp gets as far ahead of the others as it may.
 */

static int64_t volume(tex_dim3 size) { return (int64_t)size.x * size.y * size.z; }

static tex_dim3 position(int64_t i, tex_dim3 size) {
  return (tex_dim3){i % size.x, i / size.x % size.y, i / size.x / size.y};
}

/* ---- Failing ---- */

/* Abandons the block, whose frames hold nothing to release. */
__attribute__((cold, noreturn, format(printf, 3, 4))) static void fail(machine *m, int status, const char *why, ...) {
  int none = DONE;
  if (__atomic_compare_exchange_n(&m->launch->status, &none, status, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED) &&
      m->launch->complaint) {
    va_list values;
    va_start(values, why);
    vsnprintf(m->launch->complaint, COMPLAINT_BYTES, why, values);
    va_end(values);
  }
  switch_fiber(&m->fibers[m->turn], &m->home);
  __builtin_unreachable();
}

#define require(m, condition, why, ...) \
  ((condition) ? (void)0 : fail(m, MISUSED, "at line %d of the CUDA source, " why, (m)->block.line, ##__VA_ARGS__))

static void refuse(tex_block *block, const char *why) {
  fail(machine_of(block), REFUSED, "at line %d of the CUDA source, %s", block->line, why);
}

static void fail_as_diverged(machine *m, int line) {
  fail(m, DIVERGED, "while one waits at line %d of the CUDA source, another has left or waits elsewhere; "
                    "a GPU could hang or compute nonsense", line);
}

static void fail_as_stuck(machine *m) {
  int blamed = 0;
  for (int thread = 1; thread < m->threads; ++thread)
    if (m->places[thread] < m->places[blamed]) blamed = thread;
  if (m->places[blamed] != AT_MBARRIER) fail_as_diverged(m, m->lines[blamed]);
  fail(m, DEADLOCKED, "at line %d of the CUDA source, a thread waits for a phase of an mbarrier that never ends",
       m->lines[blamed]);
}

/* ---- Waiting ---- */

static void switch_to(machine *m, int thread) {
  fiber *own = &m->fibers[m->turn];
  switch_fiber(own, &m->fibers[m->turn = thread]);
}

static void wait_at(machine *m, enum place place) {
  m->places[m->turn] = place, m->lines[m->turn] = m->block.line;
  int next = m->turn;
  do {
    if (++next == m->threads) next = 0;
    if (next == m->turn) fail_as_stuck(m);
  } while (m->places[next] != RUNNING);
  switch_to(m, next);
}

/* Any `count` of the threads from `first` to before `end`. */
typedef struct {
  enum place place;
  int first, end, count;
} party;

static party whole_block(const machine *m, enum place place) { return (party){place, 0, m->threads, m->threads}; }

/* The running thread's run of `size` neighbours, which the end of the block may cut short. */
static party neighbours(const machine *m, enum place first_place, int size) {
  const int first = m->turn & -size, end = first + size < m->threads ? first + size : m->threads;
  return (party){first_place + (m->turn >> __builtin_ctz(size)), first, end, end - first};
}

static party whole_warp(machine *m) {
  const party warp = neighbours(m, AT_WARP, WARP);
  require(m, warp.count == WARP, "an instruction for a whole warp is run by one of %d threads", warp.count);
  return warp;
}

static party whole_warpgroup(machine *m) {
  const party group = neighbours(m, AT_WARPGROUP, WARPGROUP);
  require(m, group.count == WARPGROUP, "an instruction for 128 threads is run by a warpgroup of %d", group.count);
  return group;
}

/* Is true for the last to arrive, which must `release` the others. Until then they wait here. */
static bool is_last_anywhere(machine *m, party p) {
  if (++m->meetings[p.place].arrived < p.count) return wait_at(m, p.place), false;
  m->meetings[p.place].arrived = 0, m->places[m->turn] = p.place;
  return true;
}

/* The same, for threads that must all be at one instruction. The last finds the `operands` of each in the machine. */
static bool is_last(machine *m, party p, const void *operands) {
  if (!m->meetings[p.place].arrived) m->meetings[p.place].line = m->block.line;
  if (m->meetings[p.place].line != m->block.line) fail_as_diverged(m, m->block.line);
  m->operands[m->turn] = operands;
  return is_last_anywhere(m, p);
}

static void release(machine *m, party p) {
  int first = m->turn;
  for (int thread = p.end - 1; thread >= p.first; --thread)
    if (m->places[thread] == p.place) m->places[first = thread] = RUNNING;
  switch_to(m, first);
}

/* ---- Lists ---- */

/* Ctrl-C may abandon this anywhere, so a list never points to memory that was freed. */
static void *append(machine *m, list *l, size_t item_bytes) {
  if (l->count == l->capacity) {
    void *old = l->items, *room = malloc((2 * l->count + 4) * item_bytes);
    if (!room) fail(m, NO_MEMORY, "out of memory");
    l->items = l->count ? memcpy(room, old, l->count * item_bytes) : room;
    free(old);
    l->capacity = 2 * l->count + 4;
  }
  return (char *)l->items + l->count++ * item_bytes;
}

static void remove_items(list *l, size_t first, size_t count, size_t item_bytes) {
  if (!count) return;
  char *gap = (char *)l->items + first * item_bytes;
  l->count -= count;
  memmove(gap, gap + count * item_bytes, (l->count - first) * item_bytes);
}

/* How many items must be complete for no more than the last `groups_left` committed groups to be pending. */
static size_t count_due(const pipeline *p, int groups_left, size_t item_bytes) {
  size_t due = 0;
  while (due < p->pending.count && *(int *)((char *)p->pending.items + due * item_bytes) < p->committed - groups_left) ++due;
  return due;
}
