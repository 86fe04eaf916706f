/* Scratch memory for temporaries. Each thread keeps its last few blocks, so a steady caller never reaches malloc. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { LINE = 64, KEPT_BLOCKS = 16, KEPT_BYTES = 256 << 20, HUGE_PAGE = 2 << 20 };

typedef struct block { /* the header, one cache line before the memory */
  struct block *next;
  size_t capacity, asked;
} block;

static pthread_key_t spare_blocks; /* this thread's list, the most recently released first */

static _Thread_local block *blocks_in_use; /* the most recently taken first */

static atomic_int holds;

/* While there is a hold, blocks are used again but never freed, as someone may still read one that was released. */
PUBLIC void tex_hold_scratch(int change) { holds += change; }

static _Atomic int64_t scratch, peak_scratch; /* the bytes that all threads have asked for and not released */

static void count_scratch(int64_t change) {
  int64_t now = atomic_fetch_add(&scratch, change) + change, peak = atomic_load(&peak_scratch);
  while (now > peak && !atomic_compare_exchange_weak(&peak_scratch, &peak, now)) continue;
}

/* The most that temporaries have taken at once, on the CPU and on real CUDA devices, since the last call of this. */
PUBLIC int64_t tex_peak_scratch(void) { return atomic_exchange(&peak_scratch, atomic_load(&scratch)); }

static void free_blocks(void *list) {
  for (block *next, *b = list; b; b = next) {
    next = b->next;
    free(b);
  }
}

static void leave_thread(void *list) {
  if (!holds) free_blocks(list);
}

static void create_key(void) { pthread_key_create(&spare_blocks, leave_thread); }

static void *use(block *b, size_t asked) {
  count_scratch((int64_t)(b->asked = asked));
  b->next = blocks_in_use;
  blocks_in_use = b;
  return (char *)b + LINE;
}

/* The size of a buffer that no loop will touch may be negative. */
static void *allocate(const char *name, int64_t bytes) {
  size_t asked = (size_t)(bytes > 0 ? bytes : 0), size = asked + LINE;
  block *list = pthread_getspecific(spare_blocks), **best = NULL, *found = NULL;
  for (block **link = &list; *link; link = &(*link)->next)
    if ((*link)->capacity >= size && (!best || (*link)->capacity < (*best)->capacity)) best = link;
  if (best) {
    found = *best;
    *best = found->next;
    pthread_setspecific(spare_blocks, list);
    return use(found, asked);
  }
  /* Small pages land on cache sets at random, so a panel sized for L2 would partly evict itself. */
  int huge = size >= HUGE_PAGE / 16;
  if (huge) size = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  if (posix_memalign((void **)&found, huge ? HUGE_PAGE : LINE, size)) {
    fail("out of memory: cannot allocate %s, which needs at least %lld bytes", name, (long long)bytes);
    last_failure.cause = OUT_OF_MEMORY;
    return NULL;
  }
#ifdef MADV_HUGEPAGE
  if (huge) madvise(found, size, MADV_HUGEPAGE);
#endif
  found->capacity = size;
  return use(found, asked);
}

static void release(void *memory) {
  if (!memory) return;
  block *list = (block *)((char *)memory - LINE), **link = &blocks_in_use;
  count_scratch(-(int64_t)list->asked);
  while (*link != list) link = &(*link)->next;
  *link = list->next;
  link = &list;
  list->next = pthread_getspecific(spare_blocks);
  size_t bytes = 0;
  for (int count = 0; *link && count < KEPT_BLOCKS && (bytes += (*link)->capacity) <= KEPT_BYTES; ++count)
    link = &(*link)->next;
  if (!holds) {
    free_blocks(*link);
    *link = NULL;
  }
  pthread_setspecific(spare_blocks, list);
}

/* For code that was abandoned. */
static void release_since(const block *mark) {
  while (blocks_in_use != mark) release((char *)blocks_in_use + LINE);
}
