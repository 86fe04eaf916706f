/* Runs a grid of blocks on the thread pool, and gives them their barriers. It is the last of the machine's files. */

/* ---- Barriers and shuffles ---- */

static void sync_block(tex_block *block) {
  machine *m = machine_of(block);
  const party all = whole_block(m, AT_BARRIER);
  if (is_last(m, all, NULL)) ++m->phase, m->synchronized = ++m->time, release(m, all);
}

typedef struct {
  int given, *taken;
} vote;

static int sync_or(tex_block *block, int predicate) {
  machine *m = machine_of(block);
  const party all = whole_block(m, AT_BARRIER);
  int any = 0;
  const vote given = {predicate, &any};
  if (!is_last(m, all, &given)) return any;
  for (int thread = 0; thread < m->threads; ++thread) any |= !!((const vote *)m->operands[thread])->given;
  for (int thread = 0; thread < m->threads; ++thread) *((const vote *)m->operands[thread])->taken = any;
  ++m->phase, m->synchronized = ++m->time, release(m, all);
  return any;
}

static void sync_warp(tex_block *block, int lanes) {
  machine *m = machine_of(block);
  const party warp = neighbours(m, AT_WARP, lanes);
  if (is_last(m, warp, NULL)) order_party(m, warp), release(m, warp);
}

static void sync_some(tex_block *block, unsigned barrier, unsigned threads) {
  machine *m = machine_of(block);
  require(m, barrier < NAMED_BARRIERS, "there is no barrier %u", barrier);
  require(m, threads && threads % WARP == 0, "a barrier is for %u threads, which are not whole warps", threads);
  const party some = {AT_BARRIER + barrier, 0, m->threads, threads};
  if (is_last_anywhere(m, some)) order_party(m, some), release(m, some);
}

typedef struct {
  unsigned long long given, *taken;
  int source;
} exchange;

static unsigned long long shuffle(tex_block *block, int lanes, unsigned long long bits, int source_thread) {
  machine *m = machine_of(block);
  const party warp = neighbours(m, AT_WARP, lanes);
  const exchange own = {bits, &bits, source_thread};
  if (!is_last(m, warp, &own)) return bits;
  for (int thread = warp.first; thread < warp.end; ++thread) {
    const exchange *its = m->operands[thread];
    if (its->source >= warp.first && its->source < warp.end) *its->taken = ((exchange *)m->operands[its->source])->given;
  }
  release(m, warp);
  return bits;
}

/* ---- Machines. Each is kept until its CPU thread ends, and only the pages that are touched take memory. ---- */

static pthread_key_t machine_key;

static void free_machine(void *memory) {
  machine *m = memory;
  for (int thread = 0; thread < MOST_THREADS; ++thread) free(m->copies[thread].pending.items);
  for (int warp = 0; warp < MOST_WARPS; ++warp) free(m->products[warp].pending.items);
  free(m->mbarriers.items), free(m->boxes.items);
  munmap(m, sizeof *m);
}

__attribute__((constructor)) static void create_machine_key(void) { pthread_key_create(&machine_key, free_machine); }

static machine *own_machine(void) {
  machine *m = pthread_getspecific(machine_key);
  if (m) return m;
  m = mmap(NULL, sizeof *m, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (m == MAP_FAILED) return NULL;
#ifdef MADV_NOHUGEPAGE
  madvise(m, sizeof *m, MADV_NOHUGEPAGE);
#endif
  pthread_setspecific(machine_key, m);
  return m;
}

/* ---- Blocks ---- */

/* Whatever the block before this one left in flight is dropped. */
static void begin_block(machine *m) {
  m->block.index = position(m->next_block++, m->block.grid);
  m->block_began = ++m->time, m->first_phase = ++m->phase;
  m->mbarriers.count = m->boxes.count = 0;
  for (int thread = 0; thread < m->threads; ++thread) m->copies[thread].pending.count = m->copies[thread].committed = 0;
  for (int warp = 0; warp < m->threads / WARP; ++warp)
    m->products[warp].pending.count = m->products[warp].committed = m->may_multiply[warp] = 0;
}

/* A fiber plays the same thread in one block after another. Thread 0 moves the machine on, or ends its work. */
static void play_thread(void) {
  machine *m = own_machine();
  const tex_dim3 thread = position(m->turn, m->block.size);
  const party all = whole_block(m, AT_END);
  for (;;) {
    if (m->turn == 0) {
      if (m->next_block == m->end_block) switch_fiber(&m->fibers[0], &m->home);
      begin_block(m);
    }
    m->launch->kernel(&m->block, thread);
    if (is_last_anywhere(m, all)) release(m, all);
  }
}

static int run_as_fibers(const void *closure, int64_t begin, int64_t end) {
  machine *m = own_machine();
  if (!m) return NO_MEMORY;
  m->launch = (launch *)closure, m->block = m->launch->block;
  m->next_block = begin, m->end_block = end;
  m->threads = volume(m->block.size), m->turn = m->static_origin = 0;
  memset(m->places, RUNNING, m->threads);
  memset(m->meetings, 0, sizeof m->meetings);
  for (int i = 0; i < m->threads; ++i) create_fiber(&m->fibers[i], m->stacks[i], play_thread);
  switch_fiber(&m->home, &m->fibers[0]);
  return __atomic_load_n(&m->launch->status, __ATOMIC_RELAXED);
}

static int run_as_loops(const void *closure, int64_t begin, int64_t end) {
  const launch *l = closure;
  tex_block block = l->block;
  for (int64_t i = begin; i < end; ++i) {
    block.index = position(i, block.grid);
    l->kernel(&block, (tex_dim3){0});
  }
  return DONE;
}

static const tex_instructions instructions = {
    refuse, shared_address, sync_some,
    start_copy, commit_copies, wait_for_copies, fence_proxy,
    init_mbarrier, invalidate_mbarrier, fence_mbarriers, arrive, try_wait, start_box,
    load_matrices, multiply, fence_products, start_product, commit_products, wait_for_products,
};

typedef int (*tex_task)(const void *closure, int64_t begin, int64_t end);

/* Returns a status. Only a kernel that runs `as_fibers` may call the machine. `complaint` may be null. */
int tex_launch(int (*parallel_for)(tex_task, const void *, int64_t), tex_kernel kernel, int as_fibers,
               const tex_dim3 *grid, const tex_dim3 *size, unsigned shared_bytes, const char *args, char *complaint) {
  const tex_block block = {.size = *size, .grid = *grid, .args = args, .sync_block = sync_block, .sync_or = sync_or,
                           .sync_warp = sync_warp, .shuffle = shuffle, .watch = watch, .instructions = &instructions};
  launch l = {kernel, block, shared_bytes, DONE, complaint};
  return parallel_for(as_fibers ? run_as_fibers : run_as_loops, &l, volume(*grid));
}
