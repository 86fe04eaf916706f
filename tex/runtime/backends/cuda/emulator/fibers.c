/* Fibers: stacks that take turns on one CPU thread. */
#include <stddef.h>

/* Room for 64 KB of local arrays and for spills. The odd cache lines keep the tops of stacks in different sets. */
enum { STACK_BYTES = (256 << 10) + 9 * 64 };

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
