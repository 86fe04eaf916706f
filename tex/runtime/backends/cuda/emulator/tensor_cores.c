/* ldmatrix, mma.sync and wgmma. A warp's part of any product is a row of tiles of 16 x 8 sums. */

/* ---- Arithmetic. Doubles hold every product exactly, and a sum with 29 bits to spare. ---- */

enum { MOST_TERMS = 32 };

/* Some rows of the left factor, or columns of the right one. */
typedef struct {
  double at[MOST_TERMS][16]; /* by term, and then by row or column */
} strip;

static bool is_integer(enum tex_element type) { return type == TEX_S8 || type == TEX_U8; }

static int per_register(enum tex_element type) { return is_integer(type) ? 4 : type == TEX_TF32 ? 1 : 2; }

static float as_float(uint32_t bits) {
  float x;
  return memcpy(&x, &bits, sizeof x), x;
}

static uint32_t bits_at(const void *place) {
  uint32_t bits;
  return memcpy(&bits, place, sizeof bits), bits;
}

static float widened_half(uint32_t bits) {
  const uint32_t size = bits & 0x7fff, rebias = size < 0x7c00 ? 127 - 15 : 255 - 31;
  const float magnitude = size < 0x400 ? size * 0x1p-24f : as_float((size << 13) + (rebias << 23));
  return as_float(bits_at(&magnitude) | (bits & 0x8000) << 16);
}

/* Writes the elements of a register, each `step` doubles after the last. */
static void unpack(enum tex_element type, uint32_t bits, double *to, int step) {
  switch (type) {
    case TEX_F16: to[0] = widened_half(bits), to[step] = widened_half(bits >> 16); break;
    case TEX_BF16: to[0] = as_float(bits << 16), to[step] = as_float(bits & 0xffff0000); break;
    case TEX_TF32: to[0] = as_float(bits & ~0x1fffu); break;
    case TEX_S8: for (int i = 0; i < 4; ++i) to[i * step] = (int8_t)(bits >> 8 * i); break;
    case TEX_U8: for (int i = 0; i < 4; ++i) to[i * step] = (uint8_t)(bits >> 8 * i); break;
  }
}

/* Tensor cores round towards zero, but overflow to infinity. */
static uint32_t truncated(double sum) {
  const float nearest = sum;
  return bits_at(&nearest) - ((__builtin_fabs(nearest) > __builtin_fabs(sum)) & (__builtin_fabs(sum) < 0x1p128));
}

/* Adds a product to the bits of a tile's sums, which go by column and then by row. */
static void add_product(uint32_t sums[8][16], const strip *a, const strip *b, int terms, bool are_integers) {
  for (int column = 0; column < 8; ++column) {
    double product[16] = {0};
    uint32_t *sum = sums[column];
    for (int k = 0; k < terms; ++k)
      for (int row = 0; row < 16; ++row) product[row] += a->at[k][row] * b->at[k][column];
    if (are_integers) for (int row = 0; row < 16; ++row) sum[row] += (int32_t)product[row];
    else for (int row = 0; row < 16; ++row) sum[row] = truncated(product[row] + as_float(sum[row]));
  }
}

/* ---- Fragments ---- */

/* Lane l has row l / 4 and the one 8 below. Of each, it has columns 2 * (l % 4) and the next. */
static uint32_t *sum_of(uint32_t sums[8][16], int lane, int index) {
  return &sums[lane % 4 * 2 + index % 2][lane / 4 + index / 2 * 8];
}

/* Four neighbouring lanes hold 16 bytes of one row. Their next registers go down by 8 rows, and then along. */
static void unpack_fragment(strip *s, enum tex_element type, int rows, int terms, int lane, const unsigned *registers) {
  const int each = per_register(type);
  for (int k = lane % 4 * each; k < terms; k += 4 * each)
    for (int row = lane / 4; row < rows; row += 8) unpack(type, *registers++, &s->at[k][row], 16);
}

/* ---- ldmatrix and mma.sync ---- */

typedef struct {
  const char *row;
  void *const *registers;
} matrix_load;

/* Lanes 8i to 8i + 7 name the rows of matrix i. Lane l gets two elements of row l / 4, or of that column. */
static void load_matrices(tex_block *block, int count, int is_transposed, unsigned row, void *const *registers) {
  machine *m = machine_of(block);
  const party warp = whole_warp(m);
  const matrix_load own = {m->turn - warp.first < 8 * count ? shared_at(m, row, CHUNK) : NULL, registers};
  if (!is_last(m, warp, &own)) return;
  const void *const *loads = m->operands + warp.first;
  for (int lane = 0; lane < WARP; ++lane)
    for (int i = 0; i < count; ++i)
      for (int half = 0; half < 2; ++half) {
        const int major = lane / 4, minor = lane % 4 * 2 + half;
        const matrix_load *giver = loads[8 * i + (is_transposed ? minor : major)], *taker = loads[lane];
        const char *element = giver->row + 2 * (is_transposed ? major : minor);
        if (block->is_watched) watch_read(m, warp.first + lane, element, 2);
        memcpy((char *)taker->registers[i] + 2 * half, element, 2);
      }
  release(m, warp);
}

static void multiply(tex_block *block, const tex_mma *own) {
  machine *m = machine_of(block);
  const party warp = whole_warp(m);
  if (!is_last(m, warp, own)) return;
  strip a, b;
  uint32_t sums[8][16] = {{0}};
  if (own->m < 16) a = (strip){{{0}}};
  for (int lane = 0; lane < WARP; ++lane) {
    const tex_mma *its = m->operands[warp.first + lane];
    unpack_fragment(&a, own->a_type, own->m, own->k, lane, its->a);
    unpack_fragment(&b, own->b_type, 8, own->k, lane, its->b);
    for (int i = 0; i < own->m / 4; ++i) *sum_of(sums, lane, i) = its->c[i];
  }
  add_product(sums, &a, &b, own->k, is_integer(own->a_type));
  for (int lane = 0; lane < WARP; ++lane) {
    const tex_mma *its = m->operands[warp.first + lane];
    for (int i = 0; i < own->m / 4; ++i) memcpy(its->d[i], sum_of(sums, lane, i), 4);
  }
  release(m, warp);
}

/* ---- wgmma's operands in shared memory ---- */

/* Eight rows of a factor are 16 chunks, whether each has some terms of one row, or one term of all eight. */
enum { CHUNKS_OF_8_ROWS = 16, MOST_CHUNKS = (16 + 256) / 8 * CHUNKS_OF_8_ROWS };

static void check_factor(machine *m, const tex_factor *f) {
  if (f->descriptor >> 62 != 1 || f->descriptor >> 49 & 7)
    refuse(&m->block, "a descriptor of wgmma has a base offset, or another swizzle than that of 128 bytes");
  require(m, f->scale == 1 || f->scale == -1, "wgmma scales a factor by %lld, and not by 1 or -1", f->scale);
}

/* Lists the chunks of some rows, and returns the end of the list. */
static const char **find_chunks(machine *m, const tex_factor *f, int first_row, int rows, const char **chunks) {
  check_factor(m, f);
  const unsigned start = (f->descriptor & 0x3fff) << 4;
  const unsigned leading = (f->descriptor >> 16 & 0x3fff) << 4, stride = (f->descriptor >> 32 & 0x3fff) << 4;
  for (int row = first_row; row < first_row + rows; row += 8)
    for (int i = 0; i < CHUNKS_OF_8_ROWS; ++i) {
      const unsigned offset = f->is_transposed ? row / 64 * leading + row % 64 * 2 + i / 8 * stride + i % 8 * ROW_BYTES
                                               : row / 8 * stride + i / 2 * ROW_BYTES + i % 2 * CHUNK;
      *chunks++ = swizzled_chunk(m, start + offset);
    }
  return chunks;
}

static void unpack_8_rows(strip *s, int first_row, const tex_factor *f, const char *const *chunks) {
  const int each = per_register(f->type);
  for (int i = 0; i < CHUNKS_OF_8_ROWS; ++i)
    for (int word = 0; word < 4; ++word) {
      const uint32_t bits = bits_at(chunks[i] + 4 * word);
      if (f->is_transposed) unpack(f->type, bits, &s->at[i][first_row + 2 * word], 1);
      else unpack(f->type, bits, &s->at[(i % 2 * 4 + word) * each][first_row + i / 2], 16);
    }
}

/* ---- wgmma. A product is made at the wait that covers it, and its operands must be as they were at its start. ---- */

/* One warp's 16 rows. */
typedef struct {
  int group, line, chunk_count;
  uint64_t factors_digest, sums_digest;
  const char *chunks[MOST_CHUNKS]; /* those of the right factor, and then of the left */
  tex_wgmma lanes[WARP];
} product;

static uint64_t mixed(uint64_t digest, uint64_t bits) { return (digest << 7 | digest >> 57) + bits * 0x9e3779b97f4a7c15; }

static uint64_t digest_factors(const product *p) {
  uint64_t digest = 0, halves[2];
  for (int i = 0; i < p->chunk_count; ++i) {
    memcpy(halves, p->chunks[i], CHUNK);
    digest = mixed(mixed(digest, halves[0]), halves[1]);
  }
  return digest;
}

static uint64_t digest_sums(const product *p) {
  uint64_t digest = 0;
  for (const tex_wgmma *its = p->lanes; its < p->lanes + WARP; ++its)
    for (int i = 0; i < its->n / 2; ++i) digest = mixed(digest, bits_at(its->d[i]));
  return digest;
}

static void start_product(tex_block *block, const tex_wgmma *own) {
  machine *m = machine_of(block);
  const party warp = whole_warp(m);
  if (!is_last(m, warp, own)) return;
  require(m, m->may_multiply[warp.first / WARP],
          "wgmma has no wgmma.fence before it, since the kernel began or last waited for all of its products");
  pipeline *products = &m->products[warp.first / WARP];
  product *p = append(m, &products->pending, sizeof *p);
  p->group = products->committed, p->line = block->line;
  for (int lane = 0; lane < WARP; ++lane) {
    const tex_wgmma *its = m->operands[warp.first + lane];
    require(m, its->a.descriptor == own->a.descriptor && its->b.descriptor == own->b.descriptor &&
                   its->accumulates == own->accumulates,
            "the threads of a warp give wgmma different descriptors or predicates");
    p->lanes[lane] = *its;
  }
  const char **end = find_chunks(m, &own->b, 0, own->n, p->chunks);
  if (!own->is_a_in_registers) end = find_chunks(m, &own->a, warp.first % WARPGROUP / WARP * 16, 16, end);
  p->chunk_count = end - p->chunks;
  for (const char **chunk = p->chunks; chunk < end; ++chunk) {
    check_may_read(m, warp.first, *chunk, CHUNK), check_may_read(m, warp.end - 1, *chunk, CHUNK);
    require(m, is_fenced(m, *chunk), "wgmma reads shared memory that threads wrote, with no fence.proxy.async since");
  }
  p->factors_digest = digest_factors(p), p->sums_digest = digest_sums(p);
  release(m, warp);
}

static void make_product(const product *p) {
  const tex_wgmma *op = p->lanes;
  const int terms = 8 * per_register(op->a.type), tiles = op->n / 8;
  strip a, b;
  if (op->is_a_in_registers)
    for (int lane = 0; lane < WARP; ++lane) unpack_fragment(&a, op->a.type, 16, terms, lane, p->lanes[lane].a_registers);
  else
    for (int half = 0; half < 2; ++half) unpack_8_rows(&a, 8 * half, &op->a, p->chunks + (tiles + half) * CHUNKS_OF_8_ROWS);
  if (op->a.scale != op->b.scale)
    for (int i = 0; i < 16 * terms; ++i) a.at[i / 16][i % 16] *= -1;

  for (int tile = 0; tile < tiles; ++tile) {
    uint32_t sums[8][16] = {{0}};
    unpack_8_rows(&b, 0, &op->b, p->chunks + tile * CHUNKS_OF_8_ROWS);
    for (int lane = 0; lane < WARP && op->accumulates; ++lane)
      for (int i = 0; i < 4; ++i) *sum_of(sums, lane, i) = bits_at(p->lanes[lane].d[4 * tile + i]);
    add_product(sums, &a, &b, terms, is_integer(op->a.type));
    for (int lane = 0; lane < WARP; ++lane)
      for (int i = 0; i < 4; ++i) memcpy(p->lanes[lane].d[4 * tile + i], sum_of(sums, lane, i), 4);
  }
}

static void check_is_untouched(machine *m, const product *p) {
  const char *changed = digest_factors(p) != p->factors_digest ? "factors in shared memory"
                        : digest_sums(p) != p->sums_digest     ? "sums in registers"
                                                               : NULL;
  if (changed) fail(m, MISUSED, "at line %d of the CUDA source, wgmma's %s change before the wait for it", p->line, changed);
}

static void complete_products(machine *m, int warp, int groups_left, int agent) {
  list *pending = &m->products[warp].pending;
  product *products = pending->items;
  const size_t due = count_due(&m->products[warp], groups_left, sizeof(product));
  if (!due) return;
  for (size_t i = 0; i < pending->count; ++i) check_is_untouched(m, &products[i]);
  for (const product *p = products; p < products + due; ++p) {
    make_product(p);
    for (int i = 0; i < p->chunk_count; ++i) note_read(m, agent, p->chunks[i], CHUNK);
  }
  remove_items(pending, 0, due, sizeof(product));
  for (size_t i = 0; i < pending->count; ++i) products[i].sums_digest = digest_sums(&products[i]);
  if (!pending->count) m->may_multiply[warp] = false;
}

static void fence_products(tex_block *block) {
  machine *m = machine_of(block);
  const party warp = whole_warp(m);
  if (is_last(m, warp, NULL)) m->may_multiply[warp.first / WARP] = true, release(m, warp);
}

static void commit_products(tex_block *block) {
  machine *m = machine_of(block);
  const party warp = whole_warp(m);
  if (is_last(m, warp, NULL)) ++m->products[warp.first / WARP].committed, release(m, warp);
}

/* Any thread that is past the wait may hand the operands' memory on, so the whole warpgroup's products end here. */
static void wait_for_products(tex_block *block, int groups_left) {
  machine *m = machine_of(block);
  const party group = whole_warpgroup(m);
  if (!is_last(m, group, NULL)) return;
  const int agent = MOST_THREADS + group.first / WARPGROUP;
  for (int warp = group.first / WARP; warp < group.end / WARP; ++warp) complete_products(m, warp, groups_left, agent);
  for (int thread = group.first; thread < group.end; ++thread) publish(m, agent, &m->known[thread]);
  release(m, group);
}
