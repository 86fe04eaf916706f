/* One pool of threads for all parallel loops.
 *
 * The caller publishes a job and works on it too. Each thread starts on the same part of every loop, whose data may still
 * be in its cache, and then claims chunks of the others' parts, so a slow or sleeping one holds nobody up. Between jobs
 * workers spin briefly, then sleep. A caller that finds the pool busy runs its loop alone.
 */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

static const double SPIN_SECONDS = 300e-6;
enum { CHUNKS_PER_THREAD = 8, MOST_PARTS = 128, WORKER_STACK = 8 << 20 };

typedef struct {
  _Alignas(64) _Atomic int64_t next;
  int64_t end;
} loop_part;

typedef struct {
  tex_task task;
  const void *closure;
  int64_t chunk;
  failure *failure; /* the calling thread's */
  int64_t caller;
  atomic_int status;
  int num_parts;
  loop_part *parts;
} job;

static struct {
  int threads, workers;
  pthread_t *members;
  pthread_mutex_t busy, bed;
  pthread_cond_t alarm;
  _Alignas(64) _Atomic(job *) current;
  atomic_uint published;
  atomic_int callers_processor;
  _Alignas(64) atomic_int visiting; /* workers that may hold `current` */
  atomic_int sleeping;
} pool;

static void relax(unsigned spins) {
  if (spins % 256 == 255) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/* The first failure is the job's. */
static void report(job *j, int status) {
  if (status && atomic_compare_exchange_strong(&j->status, &(int){0}, status)) *j->failure = last_failure;
}

static int take_chunks(const void *shared, int64_t first_part, int64_t end_part) {
  job *j = (job *)shared;
  for (int64_t n = first_part, begin; n < end_part; ++n) {
    loop_part *p = &j->parts[n % j->num_parts];
    while (!j->status && p->next < p->end && (begin = atomic_fetch_add(&p->next, j->chunk)) < p->end) {
      report(j, j->task(j->closure, begin, begin + j->chunk < p->end ? begin + j->chunk : p->end));
      report(j, look_for_signals());
    }
  }
  return 0;
}

static void work_on(job *j, int64_t thread) {
  caller = j->caller;
  report(j, guarded(take_chunks, j, thread, thread + j->num_parts, j->task, &j->status));
}

/* Their last chunks may be long. So this looks for signals meanwhile, and once the job has failed has them abandoned. */
static void await_workers(job *j) {
  double since = 0;
  for (unsigned spins = 0; pool.visiting; ++spins) {
    relax(spins);
    if (spins % 256 != 255 || !watch.handle_signals) continue;
    if (!since) since = now();
    if (now() - since < (j->status ? SOON : watch.period)) continue;
    since = 0;
    if (j->status && take_signal()) {
      for (int i = 0; i < pool.workers; ++i) pthread_kill(pool.members[i], REMINDER);
    } else if (is_watched()) {
      watch.is_due = 1;
      report(j, look_for_signals());
    }
  }
}

static void await_job(unsigned seen) {
  double deadline = now() + SPIN_SECONDS;
  for (unsigned spins = 0; pool.published == seen; ++spins) {
    relax(spins);
    if (spins % 64 == 63 && now() > deadline) {
      pthread_mutex_lock(&pool.bed);
      ++pool.sleeping;
      while (pool.published == seen) pthread_cond_wait(&pool.alarm, &pool.bed);
      --pool.sleeping;
      pthread_mutex_unlock(&pool.bed);
    }
  }
}

/* Linux may wake a worker on its caller's processor, above all in a virtual machine, and take long to move it. */
static void step_aside(void) {
#ifdef CPU_COUNT
  cpu_set_t allowed, others;
  const int own = sched_getcpu();
  if (own < 0 || own != pool.callers_processor || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR(own, &others);
  if (CPU_COUNT(&others) < pool.workers || sched_setaffinity(0, sizeof others, &others)) return;
  sched_setaffinity(0, sizeof allowed, &allowed); /* it has moved, and need not be pinned */
#endif
}

static void *worker(void *number) {
  for (;;) {
    unsigned seen = pool.published;
    step_aside();
    ++pool.visiting;
    job *j = pool.current;
    if (j) work_on(j, (intptr_t)number);
    --pool.visiting;
    await_job(seen);
  }
  return NULL;
}

/* Workers block the application's signals, which belong to its own threads. If one cannot start, the rest do its share. */
static void start_workers(void) {
  sigset_t all, previous;
  pthread_attr_t attributes;
  pthread_t *members = realloc(pool.members, pool.threads * sizeof *members);
  if (!members) return;
  pool.members = members;
  sigfillset(&all);
  if (watch.handle_signals) sigdelset(&all, REMINDER);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, WORKER_STACK);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  for (; pool.workers < pool.threads - 1; ++pool.workers)
    if (pthread_create(&members[pool.workers], &attributes, worker, (void *)(intptr_t)(pool.workers + 1))) break;
  pool.threads = pool.workers + 1;
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static int share_out(const void *shared, int64_t unused, int64_t extent) {
  job *j = (job *)shared;
  if (extent == 1 || pool.threads == 1 || pthread_mutex_trylock(&pool.busy)) return j->task(j->closure, 0, extent);
  if (pool.workers < pool.threads - 1) start_workers();
  const int count = pool.threads < MOST_PARTS ? pool.threads : MOST_PARTS;
  const int64_t chunk = extent / (pool.threads * CHUNKS_PER_THREAD);
  loop_part parts[count];
  for (int64_t n = 0, end = 0; n < count; ++n) {
    atomic_init(&parts[n].next, end);
    parts[n].end = end += extent / count + (n < extent % count);
  }
  j->num_parts = count, j->parts = parts;
  j->chunk = chunk ? chunk : 1, j->failure = &last_failure, j->caller = tex_caller();
#ifdef CPU_COUNT
  pool.callers_processor = sched_getcpu();
#endif
  pool.current = j;
  ++pool.published;
  if (pool.sleeping) {
    pthread_mutex_lock(&pool.bed);
    pthread_cond_broadcast(&pool.alarm);
    pthread_mutex_unlock(&pool.bed);
  }
  work_on(j, 0);
  pool.current = NULL;
  await_workers(j);
  pthread_mutex_unlock(&pool.busy);
  return j->status;
}

/* The emulator comes here straight from Python, with no guard yet. */
PUBLIC int tex_parallel_for(tex_task task, const void *closure, int64_t extent) {
  if (extent <= 0) return 0;
  job j = {task, closure};
  return watch.handle_signals && pthread_getspecific(innermost) ? share_out(&j, 0, extent) : guarded(share_out, &j, 0, extent, task, NULL);
}

/* Also runs in the child of a fork, which inherits the pool's state but none of its threads. */
static void reset_pool(void) {
  pthread_mutex_init(&pool.busy, NULL);
  pthread_mutex_init(&pool.bed, NULL);
  pthread_cond_init(&pool.alarm, NULL);
  pool.current = NULL;
  pool.members = NULL;
  pool.workers = 0;
  pool.visiting = 0;
  pool.sleeping = 0;
}

static void create_pool(void) {
  if (!pool.threads) pool.threads = default_threads();
  reset_pool();
  pthread_atfork(NULL, NULL, reset_pool);
}

PUBLIC void tex_set_threads(int threads) { pool.threads = threads > 1 ? threads : 1; }
