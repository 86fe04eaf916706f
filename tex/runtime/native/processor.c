/* What this processor can run, and how many there are of it. */
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>

static int has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* All that -march=haswell and -march=skylake-avx512 let a compiler use, with registers that the system saves. */
static int hardware_level(void) {
  unsigned a, b, c, d, basic, extended, saved;
  if (!__get_cpuid(1, &a, &b, &basic, &d) || !has(basic, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_POPCNT)) return 0;
  if (!__get_cpuid(0x80000001, &a, &b, &extended, &d) || !has(extended, bit_LZCNT)) return 0;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2 | bit_BMI | bit_BMI2) || !has(saved, 0x6)) return 0;
  return has(b, bit_AVX512F | bit_AVX512CD | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) && has(saved, 0xe6) ? 2 : 1;
}
#else
static int hardware_level(void) { return 0; }
#endif

/* 0, 1 or 2 for sse, avx2 or avx512. TEX_INSTRUCTION_SET may lower it. */
PUBLIC int tex_processor_level(void) {
  const char *limit = getenv("TEX_INSTRUCTION_SET");
  int level = hardware_level(), most = !limit ? 2 : !strcmp(limit, "sse") ? 0 : !strcmp(limit, "avx2") ? 1 : 2;
  return level < most ? level : most;
}

/* For a program that sets none. Python does, and refuses a setting that makes no sense. */
static int default_threads(void) {
  const char *setting = getenv("TEX_NUM_THREADS");
  if (!setting) setting = getenv("TVM_NUM_THREADS");
  long threads = setting ? strtol(setting, NULL, 10) : 0;
  if (threads >= 1 && threads <= 4096) return (int)threads;
#ifdef CPU_COUNT
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
  threads = sysconf(_SC_NPROCESSORS_ONLN);
  return threads > 1 ? (int)threads : 1;
}
