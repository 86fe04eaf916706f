/* What inline PTX is translated into, by instructions.py. It follows warps.h, in programs that have any. */

#define tex_do(INSTRUCTION, ...) tex_running->instructions->INSTRUCTION(tex_running, ##__VA_ARGS__)

/* A statement is compiled once, however often the function around it is inlined. */
template <class Statement> static __attribute__((noinline)) void tex_asm(int line, Statement statement) {
  const tex_turn turn(line);
  statement();
}

/* It may be an operand of a statement, whose line it leaves as it was. */
static inline unsigned long __cvta_generic_to_shared(const void *pointer, int line = __builtin_LINE()) {
  const int outer_line = tex_running->line;
  tex_running->line = line;
  const unsigned address = tex_do(shared_address, pointer);
  tex_running->line = outer_line;
  return address;
}

/* ---- Conversions ---- */

/* Rounds to nearest, and ties to even. */
static inline unsigned tex_to_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline unsigned tex_to_f16(float x) { return __float2half(x).bits; }

static inline unsigned tex_fma_f16(unsigned short a, unsigned short b, unsigned short c) {
  return __double2half((double)__half2float({a}) * __half2float({b}) + __half2float({c})).bits;
}

/* Rounds to nearest, and ties away from zero. */
static inline unsigned tex_to_tf32(float x) { return (x != x ? 0x7fffffff : __float_as_uint(x) + 0x1000) & ~0x1fff; }

static inline float tex_flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
