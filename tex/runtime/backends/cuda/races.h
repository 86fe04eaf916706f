/* Finds two threads that touch one byte of shared memory with no barrier between them, at least one by writing.
 *
 * It follows the kernels' text. Those are compiled with -fsanitize=thread, which calls a hook at every access, but
 * are linked with these hooks instead of ThreadSanitizer. Shared memory is the library's thread-local storage.
 */
#include <link.h>

/* Who has touched a byte in `phase`. Threads count from 1, so 0 is nobody. Two readers are enough to have another. */
struct tex_history {
  unsigned phase;
  short writer, readers[2];
};

/* More bytes than there are of shared memory, so no two of those have the same address modulo this. */
enum { TEX_WATCHED_BYTES = 1 << 18 };
static thread_local tex_history tex_histories[TEX_WATCHED_BYTES];
static thread_local const char *tex_storage_begin, *tex_storage_end;

/* The first that was found, as `writer << 12 | other << 1 | whether the other wrote too`; or 0. */
static int tex_race;

extern "C" __attribute__((visibility("default"))) tex_unwatched int tex_take_race(void) {
  return __atomic_exchange_n(&tex_race, 0, __ATOMIC_RELAXED);
}

static tex_unwatched int tex_find_storage(dl_phdr_info *library, size_t, void *) {
  const char *begin = (const char *)library->dlpi_tls_data, *own = (const char *)&threadIdx;
  for (const auto *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; ++segment)
    if (segment->p_type == PT_TLS && begin && begin <= own && own < begin + segment->p_memsz)
      tex_storage_begin = begin, tex_storage_end = begin + segment->p_memsz;
  return tex_storage_begin != nullptr;
}

static tex_unwatched void tex_access(const void *address, size_t size, bool is_write) {
  const short own = 1 + threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  if (!tex_storage_begin) dl_iterate_phdr(tex_find_storage, nullptr);
  if (address < tex_storage_begin || address >= tex_storage_end) return;
#define tex_is_in(variable) ((size_t)address - (size_t)&variable < sizeof variable)
  if (tex_is_in(threadIdx) || tex_is_in(blockIdx) || tex_is_in(blockDim) || tex_is_in(gridDim)) return;
  if (tex_is_in(tex_running) || tex_is_in(tex_phase)) return;

  for (size_t byte = (size_t)address; byte < (size_t)address + size; ++byte) {
    tex_history &past = tex_histories[byte % TEX_WATCHED_BYTES];
    if (past.phase != tex_phase) past.phase = tex_phase, past.writer = past.readers[0] = past.readers[1] = 0;
    const short other_reader = past.readers[past.readers[0] == own];
    int race = 0, none = 0;
    if (past.writer && past.writer != own) race = past.writer << 12 | own << 1 | is_write;
    else if (is_write && other_reader) race = own << 12 | other_reader << 1;
    if (race) __atomic_compare_exchange_n(&tex_race, &none, race, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    if (is_write) past.writer = own;
    else if (past.readers[0] != own) past.readers[past.readers[0] != 0] = own;
  }
}

#define tex_hook(NAME, ...) extern "C" tex_unwatched void __tsan_##NAME(__VA_ARGS__)
#define tex_hooks(KIND, SIZE)                                                       \
  tex_hook(KIND##read##SIZE, void *address) { tex_access(address, SIZE, false); } \
  tex_hook(KIND##write##SIZE, void *address) { tex_access(address, SIZE, true); }

tex_hooks(, 1) tex_hooks(, 2) tex_hooks(, 4) tex_hooks(, 8) tex_hooks(, 16)
tex_hooks(unaligned_, 2) tex_hooks(unaligned_, 4) tex_hooks(unaligned_, 8) tex_hooks(unaligned_, 16)
tex_hook(read_range, void *address, long size) { tex_access(address, size, false); }
tex_hook(write_range, void *address, long size) { tex_access(address, size, true); }
tex_hook(init) {}
tex_hook(func_entry, void *) {}
tex_hook(func_exit, void *) {}

#ifdef __clang__
tex_hook(memcpy, void *to, const void *from, size_t size) {
  tex_access(from, size, false), tex_access(to, size, true);
  __builtin_memcpy(to, from, size);
}
tex_hook(memset, void *to, int value, size_t size) {
  tex_access(to, size, true);
  __builtin_memset(to, value, size);
}
#endif
