/* Runs a grid of emulated blocks on the thread pool. It follows emulator.h, and is loaded once for all kernels.
 *
 * The threads of a block with barriers are fibers in a ring. Each runs to its next barrier and hands over to its
 * neighbour, so when its turn comes again all have arrived. Leaving the kernel counts as one more barrier.
 */
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

enum { MOST_THREADS = 1024, KERNEL_END = 0, NO_MEMORY = -1 };

/* Room for 64 KB of local arrays and for spills. The odd cache lines keep the tops of stacks in different sets. */
enum { STACK_BYTES = (256 << 10) + 9 * 64 };

/* ---- Fibers ---- */

#if (defined(__x86_64__) || defined(__aarch64__)) && !defined(TEX_UCONTEXT)

typedef void *fiber; /* its stack pointer, at the registers that calls preserve and the address to go on from */

/* The label keeps Mach-O from adding an underscore to the name. */
__attribute__((visibility("hidden"))) void switch_fiber(fiber *from, fiber *to) __asm__("switch_fiber");

#ifdef __ELF__
#define ASSEMBLE(TEXT) __asm__(".pushsection .text\n.balign 16\n" TEXT ".popsection")
#else
#define ASSEMBLE(TEXT) __asm__(".text\n.balign 16\n" TEXT)
#endif

#ifdef __x86_64__

/* It leaves by a jump: a return would be predicted to go where this fiber came from, and not where the next one did. */
ASSEMBLE("switch_fiber:\n"
         "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
         "  mov %rsp, (%rdi)\n"
         "  mov (%rsi), %rsp\n"
         "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
         "  pop %rax; jmp *%rax\n");

static void create_fiber(fiber *f, char *stack, void (*start)(void)) {
  void **top = (void **)(stack + STACK_BYTES);
  top[-1] = NULL; /* in place of a return address, which aligns the stack as a call would */
  top[-2] = (void *)start;
  *f = top - 8;
}

#else

#define EACH_PAIR(MOVE)                                                                       \
  MOVE " x29, x30, [sp]\n" MOVE " x19, x20, [sp, #16]\n" MOVE " x21, x22, [sp, #32]\n"        \
  MOVE " x23, x24, [sp, #48]\n" MOVE " x25, x26, [sp, #64]\n" MOVE " x27, x28, [sp, #80]\n"   \
  MOVE " d8, d9, [sp, #96]\n" MOVE " d10, d11, [sp, #112]\n" MOVE " d12, d13, [sp, #128]\n"   \
  MOVE " d14, d15, [sp, #144]\n"

/* It leaves by a return, since branch protection would forbid a jump to there. */
ASSEMBLE("switch_fiber:\n"
         "sub sp, sp, #160\n" EACH_PAIR("stp")
         "mov x2, sp\n str x2, [x0]\n"
         "ldr x2, [x1]\n mov sp, x2\n"
         EACH_PAIR("ldp") "add sp, sp, #160\n"
         "ret\n");

static void create_fiber(fiber *f, char *stack, void (*start)(void)) {
  void **saved = (void **)(stack + STACK_BYTES - 160);
  saved[0] = NULL; /* the frame pointer, which ends a backtrace */
  saved[1] = (void *)start;
  *f = saved;
}

#endif

#else /* Portable, but each switch is a system call. */

#include <ucontext.h>

typedef ucontext_t fiber;

static void switch_fiber(fiber *from, fiber *to) {
  if (from != to) swapcontext(from, to);
}

static void create_fiber(fiber *f, char *stack, void (*start)(void)) {
  getcontext(f);
  f->uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
  f->uc_link = NULL;
  makecontext(f, start, 0);
}

#endif

/* ---- Blocks ---- */

typedef void (*tex_kernel)(tex_block *block, tex_dim3 thread);
typedef int (*tex_task)(const void *closure, int64_t begin, int64_t end);

typedef struct {
  tex_kernel kernel;
  tex_block block;
} launch;

/* One for each CPU thread that needs fibers, kept until it ends. Only the pages that are touched take memory. */
typedef struct {
  tex_block block; /* first, so that `barrier` finds the ring from it */
  tex_kernel kernel;
  int64_t next_block, end_block;
  int threads, turn;
  int line;   /* where thread 0 waits, and so where all must */
  int exchange; /* where the first lane of this warp waits for the others, or 0 */
  int status; /* the line of a barrier that some thread missed, or 0 */
  fiber home, fibers[MOST_THREADS];
  _Alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
} ring;

static pthread_key_t ring_key;

static void free_ring(void *r) { munmap(r, sizeof(ring)); }

__attribute__((constructor)) static void create_ring_key(void) { pthread_key_create(&ring_key, free_ring); }

static ring *own_ring(void) {
  ring *r = pthread_getspecific(ring_key);
  if (r) return r;
  r = mmap(NULL, sizeof *r, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (r == MAP_FAILED) return NULL;
#ifdef MADV_NOHUGEPAGE
  madvise(r, sizeof *r, MADV_NOHUGEPAGE);
#endif
  pthread_setspecific(ring_key, r);
  return r;
}

static int64_t volume(tex_dim3 size) { return (int64_t)size.x * size.y * size.z; }

static tex_dim3 position(int64_t i, tex_dim3 size) {
  return (tex_dim3){i % size.x, i / size.x % size.y, i / size.x / size.y};
}

/* In a warp's exchange, its last lane hands back to its first. */
static void barrier(tex_block *block, int line, int lanes) {
  ring *r = (ring *)block;
  fiber *own = &r->fibers[r->turn];
  const int first = lanes ? r->turn - r->turn % lanes : 0;
  if (r->turn == first && !r->exchange) *(lanes ? &r->exchange : &r->line) = line;
  const int wanted = r->exchange ? r->exchange : r->line;
  if (line != wanted || !lanes != !r->exchange) {
    r->status = line == KERNEL_END ? wanted : line;
    switch_fiber(own, &r->home); /* for good: a kernel's frames hold nothing to release */
  }
  if (++r->turn == r->threads || r->turn == first + lanes) r->turn = first, r->exchange = 0;
  switch_fiber(own, &r->fibers[r->turn]);
}

/* A fiber plays the same thread in one block after another. Thread 0 moves the ring on, or ends it. */
static void play_thread(void) {
  ring *r = own_ring();
  const tex_dim3 thread = position(r->turn, r->block.size);
  for (;;) {
    if (r->turn == 0) {
      if (r->next_block == r->end_block) switch_fiber(&r->fibers[0], &r->home);
      r->block.index = position(r->next_block++, r->block.grid);
    }
    r->kernel(&r->block, thread);
    barrier(&r->block, KERNEL_END, 0);
  }
}

static int run_as_fibers(const void *closure, int64_t begin, int64_t end) {
  const launch *l = closure;
  ring *r = own_ring();
  if (!r) return NO_MEMORY;
  r->kernel = l->kernel, r->block = l->block;
  r->next_block = begin, r->end_block = end;
  r->threads = volume(l->block.size), r->turn = r->exchange = r->status = 0;
  for (int i = 0; i < r->threads; ++i) create_fiber(&r->fibers[i], r->stacks[i], play_thread);
  switch_fiber(&r->home, &r->fibers[0]);
  return r->status;
}

static int run_as_loops(const void *closure, int64_t begin, int64_t end) {
  launch l = *(const launch *)closure;
  for (int64_t i = begin; i < end; ++i) {
    l.block.index = position(i, l.block.grid);
    l.kernel(&l.block, (tex_dim3){0});
  }
  return 0;
}

/* Returns 0, NO_MEMORY, or the line of a barrier that only some of a block's threads reached. */
int tex_launch(int (*parallel_for)(tex_task, const void *, int64_t), tex_kernel kernel, int has_barrier,
               const tex_dim3 *grid, const tex_dim3 *size, const char *args) {
  const launch l = {kernel, {.size = *size, .grid = *grid, .args = args, .barrier = has_barrier ? barrier : NULL}};
  return parallel_for(has_barrier ? run_as_fibers : run_as_loops, &l, volume(*grid));
}
