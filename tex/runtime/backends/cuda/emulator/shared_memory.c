/* The addresses of shared memory, what has been written to it, and cp.async. */

/* ---- Addresses ----
 *
 * As on a GPU they have 18 bits, which is all that a descriptor holds. Dynamic memory comes first. Static arrays lie
 * wherever the C++ compiler put them, so the other addresses are a window, centred on the first that the kernel names.
 */

enum { SWIZZLE_PERIOD = 1024, DYNAMIC_BEGIN = SWIZZLE_PERIOD, ADDRESSES = 1 << 18 };

static unsigned dynamic_end(const machine *m) { return DYNAMIC_BEGIN + m->launch->shared_bytes; }

static unsigned shared_address(tex_block *block, const void *pointer) {
  machine *m = machine_of(block);
  const uintptr_t offset = (uintptr_t)pointer - (uintptr_t)block->dynamic_shared.begin;
  if (offset < block->dynamic_shared.bytes) return DYNAMIC_BEGIN + offset;
  if (!m->static_origin) m->static_origin = ((uintptr_t)pointer - (dynamic_end(m) + ADDRESSES) / 2) & -SWIZZLE_PERIOD;
  const uintptr_t address = (uintptr_t)pointer - m->static_origin;
  require(m, address >= dynamic_end(m) && address < ADDRESSES, "a pointer is far from the block's other shared memory");
  return address;
}

static char *shared_at(machine *m, unsigned address, unsigned bytes) {
  require(m, !(address & (bytes - 1)), "the shared address %#x is not a multiple of %u", address, bytes);
  if (address >= DYNAMIC_BEGIN && address <= dynamic_end(m) - bytes)
    return (char *)m->block.dynamic_shared.begin + (address - DYNAMIC_BEGIN);
  require(m, m->static_origin && address >= dynamic_end(m) && address < ADDRESSES,
          "the address %#x is outside the block's shared memory", address);
  return (char *)(m->static_origin + address);
}

/* The 128-byte swizzle: the three bits that number a chunk in its row are flipped by the three above them. */
static char *swizzled_chunk(machine *m, unsigned address) { return shared_at(m, address ^ (address >> 3 & 0x70), CHUNK); }

/* ---- Writes, and the fence that shows them to tensor cores ---- */

static chunk_note *note_of(machine *m, const char *byte) { return &m->chunks[(uintptr_t)byte % WATCHED_BYTES / CHUNK]; }

static void note_writer(machine *m, const char *byte, int writer) { *note_of(m, byte) = (chunk_note){++m->time, writer}; }

static void watch(tex_block *block, const void *shared, unsigned long bytes, int is_write) {
  machine *m = machine_of(block);
  if (!is_write) return watch_read(m, m->turn, shared, bytes);
  watch_write(m, m->turn, shared, bytes, false);
  for (size_t i = 0; i < bytes; i += CHUNK) note_writer(m, (const char *)shared + i, m->turn);
}

static void fence_proxy(tex_block *block) {
  machine *m = machine_of(block);
  m->mbarriers_fenced = m->any_fenced = m->fenced[m->turn] = ++m->time;
}

/* The writer or the reader must have fenced since. Plain stores are seen only when watched; else any fence will do. */
static bool is_fenced(machine *m, const char *chunk) {
  const chunk_note *note = note_of(m, chunk);
  if (note->time < m->block_began) return m->block.is_watched || m->any_fenced > m->block_began;
  return note->writer == COPY_ENGINE || m->fenced[note->writer] > note->time || m->fenced[m->turn] > note->time;
}

/* A copy spoils its destination as it starts, and lands as late as it may. These bits are NaN in every float. */
static void spoil(machine *m, char *to, size_t bytes) {
  watch_write(m, m->turn, to, bytes, true);
  memset(to, 0xff, bytes);
}

/* ---- cp.async ---- */

typedef struct {
  int group;
  unsigned short bytes, source_bytes;
  char *to;
  const void *from;
} copy;

static void start_copy(tex_block *block, unsigned to, const void *from, unsigned bytes, unsigned source_bytes) {
  machine *m = machine_of(block);
  require(m, bytes == 4 || bytes == 8 || bytes == 16, "cp.async copies %u bytes, and not 4, 8 or 16", bytes);
  require(m, source_bytes <= bytes, "cp.async reads %d bytes for a copy of %u", (int)source_bytes, bytes);
  require(m, !((uintptr_t)from & (bytes - 1)), "the source of cp.async is not at a multiple of %u bytes", bytes);
  pipeline *own = &m->copies[m->turn];
  const copy started = {own->committed, bytes, source_bytes, shared_at(m, to, bytes), from};
  spoil(m, started.to, bytes);
  *(copy *)append(m, &own->pending, sizeof started) = started;
}

static void commit_copies(tex_block *block) { ++machine_of(block)->copies[machine_of(block)->turn].committed; }

static void wait_for_copies(tex_block *block, int groups_left) {
  machine *m = machine_of(block);
  pipeline *own = &m->copies[m->turn];
  const size_t due = count_due(own, groups_left, sizeof(copy));
  for (size_t i = 0; i < due; ++i) {
    const copy *c = (copy *)own->pending.items + i;
    if (c->source_bytes) memcpy(c->to, c->from, c->source_bytes);
    memset(c->to + c->source_bytes, 0, c->bytes - c->source_bytes);
    watch_landing(m, m->turn, c->to, c->bytes);
    note_writer(m, c->to, m->turn);
  }
  remove_items(&own->pending, 0, due, sizeof(copy));
}
