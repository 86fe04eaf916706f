/* One pool of threads for all parallel loops.
 *
 * The caller publishes a job and works on it too. Threads claim chunks from a counter, so a slow or sleeping one
 * holds nobody up. Between jobs workers spin briefly, then sleep. A caller that finds the pool busy runs its loop alone.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

static const double SPIN_SECONDS = 300e-6;
enum { CHUNKS_PER_THREAD = 8, WORKER_STACK = 8 << 20 };

typedef struct {
  tex_task task;
  const void *closure;
  int64_t extent, chunk;
  char *message; /* the calling thread's */
  int64_t caller;
  atomic_int status;
  _Alignas(64) _Atomic int64_t next;
} job;

static struct {
  int threads, workers;
  pthread_mutex_t busy, bed;
  pthread_cond_t alarm;
  _Alignas(64) _Atomic(job *) current;
  atomic_uint published;
  _Alignas(64) atomic_int visiting; /* workers that may hold `current` */
  atomic_int sleeping;
} pool;

/* Names the call that this thread works for. Workers take their job's, and a callback a new one for its own calls. */
static _Thread_local int64_t caller;
static _Atomic int64_t callers;

PUBLIC int64_t tex_caller(void) { return caller ? caller : (caller = ++callers); }

PUBLIC int64_t tex_begin_nested_calls(void) {
  int64_t outer = tex_caller();
  caller = 0;
  return outer;
}

PUBLIC void tex_end_nested_calls(int64_t outer) { caller = outer; }

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + 1e-9 * t.tv_nsec;
}

static void relax(unsigned spins) {
  if (spins % 256 == 255) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static void work_on(job *j) {
  caller = j->caller;
  for (int64_t begin; !j->status && (begin = atomic_fetch_add(&j->next, j->chunk)) < j->extent;) {
    int status = j->task(j->closure, begin, begin + j->chunk < j->extent ? begin + j->chunk : j->extent);
    if (status && !atomic_exchange(&j->status, status) && j->message != message) memcpy(j->message, message, sizeof message);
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

static void *worker(void *unused) {
  for (;;) {
    unsigned seen = pool.published;
    ++pool.visiting;
    job *j = pool.current;
    if (j) work_on(j);
    --pool.visiting;
    await_job(seen);
  }
  return unused;
}

/* Workers block all signals, which belong to the application's threads. If one cannot start, the rest do its share. */
static void start_workers(void) {
  sigset_t all, previous;
  pthread_attr_t attributes;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, WORKER_STACK);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  while (pool.workers < pool.threads - 1 && !pthread_create(&thread, &attributes, worker, NULL)) ++pool.workers;
  pool.threads = pool.workers + 1;
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

PUBLIC int tex_parallel_for(tex_task task, const void *closure, int64_t extent) {
  if (extent <= 0) return 0;
  if (extent == 1 || pool.threads == 1 || pthread_mutex_trylock(&pool.busy)) return task(closure, 0, extent);
  if (pool.workers < pool.threads - 1) start_workers();
  int64_t chunk = extent / (pool.threads * CHUNKS_PER_THREAD);
  job j = {task, closure, extent, chunk ? chunk : 1, message, tex_caller()};
  pool.current = &j;
  ++pool.published;
  if (pool.sleeping) {
    pthread_mutex_lock(&pool.bed);
    pthread_cond_broadcast(&pool.alarm);
    pthread_mutex_unlock(&pool.bed);
  }
  work_on(&j);
  pool.current = NULL;
  for (unsigned spins = 0; pool.visiting; ++spins) relax(spins);
  pthread_mutex_unlock(&pool.busy);
  return j.status;
}

/* Also runs in the child of a fork, which inherits the pool's state but none of its threads. */
static void reset_pool(void) {
  pthread_mutex_init(&pool.busy, NULL);
  pthread_mutex_init(&pool.bed, NULL);
  pthread_cond_init(&pool.alarm, NULL);
  pool.current = NULL;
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
