/* What a kernel and the machine that runs it know of each other. It is both C and C++, and comes first in each. */

typedef struct {
  unsigned x, y, z;
} tex_dim3;

typedef struct {
  unsigned char *begin;
  unsigned bytes;
} tex_room;

typedef struct tex_block {
  tex_dim3 index, size, grid;
  const char *args; /* in slots of 8 bytes */

  /* The kernel fills these in. */
  tex_room dynamic_shared; /* all that the GPU has, of which a launch takes the start */
  int is_watched;          /* for races */
  int line;                /* of the source, at which the running thread calls the machine */

  void (*sync_block)(struct tex_block *);
  int (*sync_or)(struct tex_block *, int predicate);
  void (*sync_warp)(struct tex_block *, int lanes);
  unsigned long long (*shuffle)(struct tex_block *, int lanes, unsigned long long bits, int source_thread);
  void (*watch)(struct tex_block *, const void *shared, unsigned long bytes, int is_write);
  const struct tex_instructions *instructions;
} tex_block;

enum tex_element { TEX_F16, TEX_BF16, TEX_TF32, TEX_S8, TEX_U8 };

/* One thread's operands of mma.sync: the registers that it writes, and the bits of those that it reads. */
typedef struct {
  int m, k;
  enum tex_element a_type, b_type;
  void *d[4];
  unsigned a[4], b[2], c[4];
} tex_mma;

typedef struct {
  enum tex_element type;
  unsigned long long descriptor;
  long long scale, is_transposed;
} tex_factor;

/* One thread's operands of wgmma.mma_async. */
typedef struct {
  int n;
  tex_factor a, b;
  int accumulates, is_a_in_registers;
  unsigned a_registers[4];
  void *d[128];
} tex_wgmma;

/* An `unsigned` address is one of shared memory. */
typedef struct tex_instructions {
  void (*refuse)(tex_block *, const char *why);
  unsigned (*shared_address)(tex_block *, const void *pointer);
  void (*sync_some)(tex_block *, unsigned barrier, unsigned threads);

  void (*start_copy)(tex_block *, unsigned to, const void *from, unsigned bytes, unsigned source_bytes);
  void (*commit_copies)(tex_block *);
  void (*wait_for_copies)(tex_block *, int groups_left);
  void (*fence_proxy)(tex_block *);

  void (*init_mbarrier)(tex_block *, unsigned mbarrier, unsigned count);
  void (*invalidate_mbarrier)(tex_block *, unsigned mbarrier);
  void (*fence_mbarriers)(tex_block *);
  void (*arrive)(tex_block *, unsigned mbarrier, unsigned expected_bytes);
  int (*try_wait)(tex_block *, unsigned mbarrier, unsigned parity);
  void (*start_box)(tex_block *, unsigned to, const void *map, int rank, const unsigned *corner, unsigned mbarrier);

  void (*load_matrices)(tex_block *, int count, int is_transposed, unsigned row, void *const *registers);
  void (*multiply)(tex_block *, const tex_mma *);
  void (*fence_products)(tex_block *);
  void (*start_product)(tex_block *, const tex_wgmma *);
  void (*commit_products)(tex_block *);
  void (*wait_for_products)(tex_block *, int groups_left);
} tex_instructions;
