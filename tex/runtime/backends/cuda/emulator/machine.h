/* The state of one emulated multiprocessor. Each CPU thread has its own, and runs one block at a time on it. */
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { WARP = 32, WARPGROUP = 4 * WARP, MOST_THREADS = 1024, NAMED_BARRIERS = 16 };
enum { MOST_WARPS = MOST_THREADS / WARP, MOST_WARPGROUPS = MOST_THREADS / WARPGROUP };

/* How a launch ends. device.py knows these numbers. */
enum status { NO_MEMORY = -1, DONE, DIVERGED, DEADLOCKED, RACED, MISUSED, REFUSED };
enum { COMPLAINT_BYTES = 512 };

typedef void (*tex_kernel)(tex_block *block, tex_dim3 thread);

typedef struct {
  tex_kernel kernel;
  tex_block block;
  unsigned shared_bytes; /* the dynamic ones */
  int status;            /* of the first block to fail */
  char *complaint;       /* that block's, if anyone wants it */
} launch;

/* Where a thread can wait. A stuck block is blamed on the first of these at which one does. */
enum place {
  RUNNING,
  AT_MBARRIER,
  AT_WARP,
  AT_WARPGROUP = AT_WARP + MOST_WARPS,
  AT_BARRIER = AT_WARPGROUP + MOST_WARPGROUPS, /* the first of the named ones, which is that of __syncthreads */
  AT_END = AT_BARRIER + NAMED_BARRIERS,
  PLACES
};

typedef struct {
  void *items;
  size_t count, capacity;
} list;

/* Work in the background, oldest first. Each item starts with the number of its group. */
typedef struct {
  list pending;
  int committed; /* groups */
} pipeline;

/* ---- What is noted about shared memory. The tables go by the host's addresses, modulo this. ---- */

enum { WATCHED_BYTES = 1 << 20, CHUNK = 16 };

/* Memory is accessed by threads, and by the tensor cores of each warpgroup. */
enum { AGENTS = MOST_THREADS + MOST_WARPGROUPS };

/* An agent's accesses are known to be over if they were made before this time, by its own clock. */
typedef struct {
  unsigned of[AGENTS];
} clocks;

typedef struct {
  unsigned time;
  short agent;
  bool is_made;
} access_note;

/* Who has touched a byte between two barriers of the block, which is a `phase`. */
typedef struct {
  uint64_t phase;
  bool is_awaited; /* a copy to it has started, and has not landed */
  access_note write, reads[2];
} history;

/* The last write to a chunk. Tensor cores see that of a thread only after a proxy fence. */
enum { COPY_ENGINE = -1 };
typedef struct {
  uint64_t time;
  int writer;
} chunk_note;

typedef struct {
  tex_block block; /* first, so that the machine is found from it */
  launch *launch;
  int64_t next_block, end_block;

  int threads, turn;
  unsigned char places[MOST_THREADS];
  int lines[MOST_THREADS];            /* at which they wait */
  const void *operands[MOST_THREADS]; /* of the instructions at which they wait */
  struct { int arrived, line; } meetings[PLACES];

  uintptr_t static_origin; /* see shared_memory.c */
  uint64_t time;           /* which moves on at each event that the next line or a chunk_note records */
  uint64_t block_began, synchronized, mbarriers_fenced, any_fenced, fenced[MOST_THREADS];
  pipeline copies[MOST_THREADS], products[MOST_WARPS];
  bool may_multiply[MOST_WARPS];
  list mbarriers, boxes;
  chunk_note chunks[WATCHED_BYTES / CHUNK];

  uint64_t phase, first_phase;
  clocks known[AGENTS];
  history histories[WATCHED_BYTES];

  fiber home, fibers[MOST_THREADS];
  _Alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
} machine;

static machine *machine_of(tex_block *block) { return (machine *)block; }
