/* Tells races.c of each access that a kernel's own code makes to shared memory.
 *
 * It follows the kernels' text. Those are compiled with -fsanitize=thread, which calls a hook at every access, but
 * are linked with these hooks instead of ThreadSanitizer. Shared memory is the library's thread-local storage.
 */
#include <link.h>

static thread_local const char *tex_storage_begin, *tex_storage_end;

static tex_unwatched int tex_find_storage(dl_phdr_info *library, size_t, void *) {
  const char *begin = (const char *)library->dlpi_tls_data, *own = (const char *)&threadIdx;
  for (const auto *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; ++segment)
    if (segment->p_type == PT_TLS && begin && begin <= own && own < begin + segment->p_memsz)
      tex_storage_begin = begin, tex_storage_end = begin + segment->p_memsz;
  return tex_storage_begin != nullptr;
}

static tex_unwatched void tex_access(const void *address, size_t size, bool is_write) {
  if (!tex_storage_begin) dl_iterate_phdr(tex_find_storage, nullptr);
  if (address < tex_storage_begin || address >= tex_storage_end) return;
#define tex_is_in(variable) ((size_t)address - (size_t)&variable < sizeof variable)
  if (tex_is_in(threadIdx) || tex_is_in(blockIdx) || tex_is_in(blockDim) || tex_is_in(gridDim)) return;
  if (!tex_is_in(tex_running)) tex_running->watch(tex_running, address, size, is_write);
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
