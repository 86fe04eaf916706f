/* mbarriers, and the boxes of tensors that the copy engine fetches. A box lands only once a thread waits for it. */

/* ---- mbarriers. Their state is kept here, and their 8 bytes of shared memory hold a tag that finds it. ---- */

typedef struct {
  uint64_t made;      /* the time of its initialization */
  int maker;          /* the thread that did it */
  int count, missing; /* arrivals: of each phase, and those that this one still needs */
  int bytes;          /* expected, and not landed */
  unsigned parity;    /* of this phase */
  clocks published;
} mbarrier;

enum { MOST_COUNTED = (1 << 20) - 1 };

static uint64_t first_tag(const machine *m) { return m->block_began * 0x9e3779b97f4a7c15; }

static mbarrier *mbarrier_at(machine *m, unsigned address) {
  const char *place = shared_at(m, address, 8);
  uint64_t tag;
  memcpy(&tag, place, sizeof tag);
  require(m, tag - first_tag(m) < m->mbarriers.count, "an mbarrier is not initialized, or has been overwritten");
  check_may_read(m, m->turn, place, 8);
  mbarrier *b = (mbarrier *)m->mbarriers.items + (tag - first_tag(m));
  require(m, b->maker == m->turn || m->synchronized > b->made,
          "a thread uses an mbarrier that another initialized, with no barrier since");
  return b;
}

static void init_mbarrier(tex_block *block, unsigned address, unsigned count) {
  machine *m = machine_of(block);
  require(m, count >= 1 && count <= MOST_COUNTED, "an mbarrier cannot count %u arrivals", count);
  char *place = shared_at(m, address, 8);
  const uint64_t tag = first_tag(m) + m->mbarriers.count;
  watch_write(m, m->turn, place, 8, false);
  memcpy(place, &tag, sizeof tag);
  *(mbarrier *)append(m, &m->mbarriers, sizeof(mbarrier)) = (mbarrier){++m->time, m->turn, count, count};
}

static void invalidate_mbarrier(tex_block *block, unsigned address) {
  machine *m = machine_of(block);
  const mbarrier *b = mbarrier_at(m, address);
  require(m, b->missing == b->count && !b->bytes, "an mbarrier is invalidated in the middle of a phase");
  memset(shared_at(m, address, 8), 0, 8);
}

static void fence_mbarriers(tex_block *block) { machine_of(block)->mbarriers_fenced = ++machine_of(block)->time; }

/* Ends the phase if it is complete. Whoever waits for any mbarrier then tries again. */
static void update(machine *m, mbarrier *b) {
  if (!b->missing && !b->bytes) b->missing = b->count, b->parity ^= 1;
  for (int thread = 0; thread < m->threads; ++thread)
    if (m->places[thread] == AT_MBARRIER) m->places[thread] = RUNNING;
}

/* ---- Boxes ---- */

/* In place of CUtensorMap, which is opaque. The innermost dimension is first. tensor_maps.py has checked it. */
typedef struct {
  const char *address;
  int32_t itemsize, rank;
  int64_t shape[5], strides[5];
  int32_t box[5];
  char unused[12];
} tensor_map;

enum { ROW_BYTES = 128 };

typedef struct {
  tensor_map map;
  int corner[5], rows, thread;
  unsigned to;
  size_t mbarrier;
} box;

static void start_box(tex_block *block, unsigned to, const void *map, int rank, const unsigned *corner, unsigned at) {
  machine *m = machine_of(block);
  mbarrier *counter = mbarrier_at(m, at);
  box b = {.rows = 1, .thread = m->turn, .to = to, .mbarrier = counter - (mbarrier *)m->mbarriers.items};
  memcpy(&b.map, map, sizeof b.map);
  memcpy(b.corner, corner, rank * sizeof *corner);
  require(m, m->mbarriers_fenced > counter->made, "the copy engine is given a new mbarrier, with no fence since its init");
  require(m, rank == b.map.rank, "a copy in %d dimensions is given a tensor map of %d", rank, b.map.rank);
  require(m, to % ROW_BYTES == 0, "a box goes to the shared address %#x, which is not a multiple of 128", to);
  require(m, (int64_t)b.corner[0] * b.map.itemsize % CHUNK == 0,
          "a box starts at element %d of a row, which is not at a multiple of 16 bytes", b.corner[0]);
  for (int axis = 1; axis < rank; ++axis) b.rows *= b.map.box[axis];
  for (int i = 0; i < b.rows * ROW_BYTES; i += CHUNK) spoil(m, swizzled_chunk(m, to + i), CHUNK);
  *(box *)append(m, &m->boxes, sizeof b) = b;
  update(m, counter);
}

/* Reads one row of a box, with zeros for what is outside the tensor. */
static void read_row(const box *b, int row, char *to) {
  const tensor_map *map = &b->map;
  memset(to, 0, ROW_BYTES);
  int64_t offset = 0;
  for (int axis = 1; axis < map->rank; row /= map->box[axis++]) {
    const int64_t index = (int64_t)b->corner[axis] + row % map->box[axis];
    if (index < 0 || index >= map->shape[axis]) return;
    offset += index * map->strides[axis];
  }
  const int64_t start = (int64_t)b->corner[0] * map->itemsize, length = map->shape[0] * map->itemsize;
  const int64_t begin = start < 0 ? 0 : start, end = start + ROW_BYTES < length ? start + ROW_BYTES : length;
  if (begin < end) memcpy(to + (begin - start), map->address + offset + begin, end - begin);
}

static void land(machine *m, const box *b, mbarrier *counter) {
  for (int row = 0; row < b->rows; ++row) {
    char bytes[ROW_BYTES];
    read_row(b, row, bytes);
    for (int i = 0; i < ROW_BYTES; i += CHUNK) {
      char *to = swizzled_chunk(m, b->to + row * ROW_BYTES + i);
      memcpy(to, bytes + i, CHUNK);
      watch_landing(m, b->thread, to, CHUNK);
      note_writer(m, to, COPY_ENGINE);
    }
  }
  publish(m, b->thread, &counter->published);
  counter->bytes -= b->rows * ROW_BYTES;
  update(m, counter);
}

/* Lands the oldest box that an mbarrier counts, if its phase waits for nothing but boxes. */
static bool land_next(machine *m, mbarrier *counter) {
  const box *boxes = m->boxes.items;
  for (size_t i = 0; i < m->boxes.count && !counter->missing; ++i)
    if ((mbarrier *)m->mbarriers.items + boxes[i].mbarrier == counter) {
      land(m, &boxes[i], counter);
      remove_items(&m->boxes, i, 1, sizeof(box));
      return true;
    }
  return false;
}

/* ---- Arriving and waiting ---- */

static void arrive(tex_block *block, unsigned address, unsigned expected_bytes) {
  machine *m = machine_of(block);
  mbarrier *b = mbarrier_at(m, address);
  require(m, b->missing, "a thread arrives at an mbarrier whose phase has had all of its arrivals, and may not be over");
  require(m, expected_bytes <= MOST_COUNTED, "an mbarrier cannot expect %u bytes", expected_bytes);
  publish(m, m->turn, &b->published);
  b->bytes += expected_bytes, --b->missing;
  update(m, b);
}

/* If the phase is not over, this gives up as soon as anything has changed, and the kernel must try again. */
static int try_wait(tex_block *block, unsigned address, unsigned parity) {
  machine *m = machine_of(block);
  mbarrier *b = mbarrier_at(m, address);
  require(m, parity <= 1, "the parity of a phase is %u, and not 0 or 1", parity);
  if (b->parity != parity) return acquire(m, m->turn, &b->published), true;
  if (!land_next(m, b)) wait_at(m, AT_MBARRIER);
  return false;
}
