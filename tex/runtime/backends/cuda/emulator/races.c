/* Finds two accesses to one byte of shared memory, at least one a write, that nothing puts in order.
 *
 * A barrier of the whole block starts a new phase, and all that came before is forgotten. Within a phase, vector clocks
 * follow the other ways to synchronize. Only two reads of a byte are remembered, so this errs towards silence.
 */

typedef struct {
  char text[48];
} name;

static name name_of(const machine *m, int agent) {
  name n;
  const tex_dim3 at = position(agent, m->block.size);
  if (agent < MOST_THREADS) snprintf(n.text, sizeof n.text, "thread (%u, %u, %u)", at.x, at.y, at.z);
  else snprintf(n.text, sizeof n.text, "a product of warpgroup %d", agent - MOST_THREADS);
  return n;
}

static void fail_as_raced(machine *m, int writer, int other, bool is_write) {
  fail(m, RACED, "%s writes what %s %s, with no barrier between them", name_of(m, writer).text, name_of(m, other).text,
       is_write ? "writes" : "reads");
}

/* ---- Clocks ---- */

static void merge(const machine *m, clocks *into, const clocks *from) {
  for (int agent = 0; agent < AGENTS; agent = agent + 1 == m->threads ? MOST_THREADS : agent + 1)
    if (into->of[agent] < from->of[agent]) into->of[agent] = from->of[agent];
}

/* Whoever acquires these clocks comes after all that the agent has done or knows of. */
static void publish(machine *m, int agent, clocks *to) {
  if (!m->block.is_watched) return;
  ++m->known[agent].of[agent];
  merge(m, to, &m->known[agent]);
}

static void acquire(machine *m, int agent, const clocks *from) {
  if (m->block.is_watched) merge(m, &m->known[agent], from);
}

/* All that the threads at a meeting have done comes before all that they will do. */
static void order_party(machine *m, party p) {
  m->synchronized = ++m->time;
  if (!m->block.is_watched) return;
  clocks common = {{0}};
  for (int thread = p.first; thread < p.end; ++thread)
    if (m->places[thread] == p.place) publish(m, thread, &common);
  for (int thread = p.first; thread < p.end; ++thread)
    if (m->places[thread] == p.place) acquire(m, thread, &common);
}

static bool is_over(const machine *m, access_note past, int agent) {
  return !past.is_made || past.agent == agent || past.time < m->known[agent].of[past.agent];
}

static access_note now(const machine *m, int agent) { return (access_note){m->known[agent].of[agent], agent, true}; }

/* ---- Accesses ---- */

static history *history_of(machine *m, const char *byte) {
  history *h = &m->histories[(uintptr_t)byte % WATCHED_BYTES];
  const bool is_awaited = h->is_awaited && h->phase >= m->first_phase;
  if (h->phase != m->phase && !is_awaited) *h = (history){m->phase};
  return h;
}

static void check_is_written(machine *m, const history *h, int agent, bool is_write) {
  if (h->is_awaited)
    fail(m, RACED, "%s has started a copy to what %s %s, with no wait between them", name_of(m, h->write.agent).text,
         name_of(m, agent).text, is_write ? "writes" : "reads");
  if (!is_over(m, h->write, agent)) fail_as_raced(m, h->write.agent, agent, is_write);
}

static void check_may_read(machine *m, int agent, const char *begin, size_t bytes) {
  if (!m->block.is_watched) return;
  for (size_t i = 0; i < bytes; ++i) check_is_written(m, history_of(m, begin + i), agent, false);
}

/* A read takes the place of one that it follows. Of three others, those of different warps are kept. */
static void note_read(machine *m, int agent, const char *begin, size_t bytes) {
  if (!m->block.is_watched) return;
  for (size_t i = 0; i < bytes; ++i) {
    access_note *reads = history_of(m, begin + i)->reads;
    if (is_over(m, reads[0], agent)) reads[0] = now(m, agent);
    else if (is_over(m, reads[1], agent) || agent / WARP != reads[0].agent / WARP) reads[1] = now(m, agent);
  }
}

static void watch_read(machine *m, int agent, const char *begin, size_t bytes) {
  check_may_read(m, agent, begin, bytes);
  note_read(m, agent, begin, bytes);
}

static void watch_write(machine *m, int agent, const char *begin, size_t bytes, bool is_awaited) {
  if (!m->block.is_watched) return;
  for (size_t i = 0; i < bytes; ++i) {
    history *h = history_of(m, begin + i);
    check_is_written(m, h, agent, true);
    for (int r = 0; r < 2; ++r)
      if (!is_over(m, h->reads[r], agent)) fail_as_raced(m, agent, h->reads[r].agent, false);
    *h = (history){m->phase, is_awaited, now(m, agent)};
  }
}

/* A copy that lands counts as a write of the thread that started it. */
static void watch_landing(machine *m, int thread, const char *begin, size_t bytes) {
  if (!m->block.is_watched) return;
  for (size_t i = 0; i < bytes; ++i) *history_of(m, begin + i) = (history){m->phase, false, now(m, thread)};
}
