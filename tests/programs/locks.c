/* Contended locks of every kind, with the waiting that each causes. */
#include "fixture.h"
#include <fcntl.h>
#include <semaphore.h>
#include <sys/file.h>
#include <sys/mman.h>

static Threads threads, idlers;
static volatile int stopping;
static uint64_t wait_ns;

/* Lets the threads run for the time in the second argument. */
HELPER void let_run(void) {
    sleep_ns(deadline() - now_ns());
    stopping = 1;
    join(&threads);
    report("wait_ns", wait_ns);
}

/* A thread that calls `step` again and again, with a rest in between. */
#define REPEATER(name, step, rest_ns) \
    SITE void *name(void *unused) {   \
        while (!stopping) {           \
            step();                   \
            sleep_ns(rest_ns);        \
        }                             \
        return unused;                \
    }

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t stats_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t index_lock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_cond_t work_arrived = PTHREAD_COND_INITIALIZER;

HELPER void hold(pthread_mutex_t *mutex, uint64_t ns) {
    pthread_mutex_lock(mutex);
    sleep_ns(ns);
    pthread_mutex_unlock(mutex);
}

SITE void *idle_worker(void *unused) {
    pthread_mutex_lock(&queue_lock);
    while (!stopping) {
        pthread_cond_wait(&work_arrived, &queue_lock);
    }
    pthread_mutex_unlock(&queue_lock);
    return unused;
}

SITE void evict(void) {
    TIMED(wait_ns, pthread_mutex_lock(&cache_lock));
    sleep_ns(60 * MS);
    pthread_mutex_unlock(&cache_lock);
}

SITE void lookup(void) {
    TIMED(wait_ns, pthread_mutex_lock(&cache_lock));
    pthread_mutex_unlock(&cache_lock);
}

SITE void rebuild_index(void) {
    TIMED(wait_ns, pthread_rwlock_wrlock(&index_lock));
    sleep_ns(60 * MS);
    pthread_rwlock_unlock(&index_lock);
}

SITE void search_index(void) {
    TIMED(wait_ns, pthread_rwlock_rdlock(&index_lock));
    pthread_rwlock_unlock(&index_lock);
}

SITE void update_stats(void) { hold(&stats_lock, 2 * MS); }

REPEATER(evictor, evict, 10 * MS)
REPEATER(reader, lookup, 5 * MS)
REPEATER(indexer, rebuild_index, 10 * MS)
REPEATER(searcher, search_index, 5 * MS)
REPEATER(accountant, update_stats, 1 * MS)

/* One thread holds a lock long while eight queue, beside a lesser lock and 100 idle workers. */
HELPER void convoy(void *(*holder)(void *), void *(*waiter)(void *)) {
    spawn(&idlers, 100, idle_worker);
    sleep_ns(100 * MS);
    ready();
    spawn(&threads, 1, holder);
    spawn(&threads, 8, waiter);
    spawn(&threads, 2, accountant);
    let_run();
}

SITE void mutex_convoy(void) { convoy(evictor, reader); }
SITE void rwlock_convoy(void) { convoy(indexer, searcher); }

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;

SITE void rotate_log(void) { hold(&log_lock, 50 * MS); }

SITE void evict_and_log(void) {
    pthread_mutex_lock(&cache_lock);
    pthread_mutex_lock(&log_lock);
    pthread_mutex_unlock(&log_lock);
    pthread_mutex_unlock(&cache_lock);
}

REPEATER(rotator, rotate_log, 5 * MS)
REPEATER(logging_evictor, evict_and_log, 5 * MS)

/* Readers wait for cache_lock, whose holder waits for log_lock, whose holder sleeps. */
SITE void chain(void) {
    ready();
    spawn(&threads, 1, rotator);
    spawn(&threads, 1, logging_evictor);
    spawn(&threads, 4, reader);
    let_run();
}

SITE void evict_slowly(void) {
    TIMED(wait_ns, pthread_mutex_lock(&cache_lock));
    sleep_ns(60 * MS);
    pthread_mutex_unlock(&cache_lock);
}

REPEATER(taker, evict_slowly, 1 * MS)

/* Each thread sleeps with the lock in its turn, so any that waits will soon own it. */
SITE void turns(void) {
    ready();
    spawn(&threads, 4, taker);
    let_run();
}

static pthread_mutex_t config_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t reloading;

SITE void *read_config(void *unused) {
    pthread_barrier_wait(&reloading);
    pthread_mutex_lock(&config_lock);
    pthread_mutex_unlock(&config_lock);
    return unused;
}

SITE void reload_config(void) {
    pthread_mutex_lock(&config_lock);
    pthread_barrier_wait(&reloading);
    sleep_ns(3 * SECOND);
    pthread_mutex_unlock(&config_lock);
}

/* 2,000 threads queue behind one long hold, and then pass the lock on, one to the next. */
SITE void many_waiters(void) {
    enum { READERS = 2000 };
    static pthread_t readers[READERS];
    pthread_attr_t small;
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 1 << 16) == 0);
    CHECK(pthread_barrier_init(&reloading, NULL, READERS + 1) == 0);
    for (int reader = 0; reader < READERS; reader++) {
        CHECK(pthread_create(&readers[reader], &small, read_config, NULL) == 0);
    }
    ready();
    reload_config();
    for (int reader = 0; reader < READERS; reader++) {
        CHECK(pthread_join(readers[reader], NULL) == 0);
    }
}

SITE void *poll_config(void *index) {
    for (usleep((uintptr_t)index * 500);; sleep(1)) {
        pthread_mutex_lock(&config_lock);
        pthread_mutex_unlock(&config_lock);
    }
    return index;
}

/* With tail calls, only the stack of its sleep shows this function. */
SITE void parse_config(void) {
    pthread_mutex_lock(&config_lock);
    sleep(2);
    pthread_mutex_unlock(&config_lock);
}

/* One sleep with a lock, among more sleeps without it than can have their stacks read. */
SITE void many_sleepers(void) {
    pthread_t poller;
    pthread_attr_t small;
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 1 << 16) == 0);
    for (uintptr_t index = 0; index < 2000; index++) {
        CHECK(pthread_create(&poller, &small, poll_config, (void *)index) == 0);
    }
    ready();
    sleep(2);
    parse_config();
    sleep(3);
}

static struct {
    char slots[0x40];
    pthread_mutex_t lock;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};
static pthread_mutex_t *on_heap;
static sem_t permits;
static int shared_file;

SITE void take_member(void) { hold(&pool.lock, 10 * MS); }
SITE void take_nameless(void) { hold(on_heap, 10 * MS); }

SITE void take_permit(void) {
    sem_wait(&permits);
    sleep_ns(10 * MS);
    sem_post(&permits);
}

HELPER int reopen_shared_file(void) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", shared_file);
    return open(path, O_RDWR);
}

SITE void take_flock(void) {
    int file = reopen_shared_file();
    CHECK(flock(file, LOCK_EX) == 0);
    sleep_ns(10 * MS);
    close(file);
}

SITE void take_range(void) {
    int file = reopen_shared_file();
    struct flock range = {.l_type = F_WRLCK, .l_len = 1};
    CHECK(fcntl(file, F_OFD_SETLKW, &range) == 0);
    sleep_ns(10 * MS);
    close(file);
}

REPEATER(member_user, take_member, 1 * MS)
REPEATER(nameless_user, take_nameless, 1 * MS)
REPEATER(permit_user, take_permit, 1 * MS)
REPEATER(flock_user, take_flock, 1 * MS)
REPEATER(range_user, take_range, 1 * MS)

SITE void kinds(void) {
    on_heap = malloc(sizeof *on_heap);
    pthread_mutex_init(on_heap, NULL);
    sem_init(&permits, 0, 1);
    shared_file = fileno(tmpfile());
    report("on_heap", (uintptr_t)on_heap);
    ready();
    spawn(&threads, 2, member_user);
    spawn(&threads, 2, nameless_user);
    spawn(&threads, 2, permit_user);
    spawn(&threads, 2, flock_user);
    spawn(&threads, 2, range_user);
    let_run();
}

HELPER void map_and_unmap(size_t size, int flags) {
    flags |= MAP_PRIVATE | MAP_ANONYMOUS;
    munmap(mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0), size);
}

/* The kernel holds the address space's lock while it fills the mapping. */
SITE void populate(void) { map_and_unmap(64 << 20, MAP_POPULATE); }
SITE void map_page(void) { map_and_unmap(4096, 0); }

REPEATER(populator, populate, 1 * MS)
REPEATER(mapper, map_page, 1 * MS)

SITE void address_space(void) {
    ready();
    spawn(&threads, 1, populator);
    spawn(&threads, 2, mapper);
    let_run();
}

/* One thread, so whoever makes it wait for its address space is the tracer. */
SITE void alone(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end;) {
        map_and_unmap(256 << 10, MAP_POPULATE);
        for (int i = 0; i < 100; i++) {
            free(keep(malloc(32)));
        }
    }
}

/* Blocks too large for the tcache, so that each call takes the arena's lock. */
SITE void *allocate_in_arena(void *unused) {
    void *blocks[16] = {0};
    for (unsigned i = 0; !stopping; i++) {
        free(blocks[i % 16]);
        blocks[i % 16] = keep(malloc(2000 + i * 61 % 4000));
    }
    return unused;
}

SITE void arena(void) {
    ready();
    spawn(&threads, 8, allocate_in_arena);
    let_run();
}

static pthread_barrier_t both_hold_one;

HELPER void take_both(pthread_mutex_t *first, pthread_mutex_t *second) {
    pthread_mutex_lock(first);
    pthread_barrier_wait(&both_hold_one);
    pthread_mutex_lock(second);
}

SITE void *cache_then_log(void *unused) {
    take_both(&cache_lock, &log_lock);
    return unused;
}

SITE void *log_then_cache(void *unused) {
    take_both(&log_lock, &cache_lock);
    return unused;
}

SITE void deadlock(void) {
    pthread_barrier_init(&both_hold_one, NULL, 2);
    spawn(&threads, 1, cache_then_log);
    spawn(&threads, 1, log_then_cache);
    sleep_ns(200 * MS);
    ready();
}

int main(int argc, char **argv) {
    SCENARIO(mutex_convoy)
    SCENARIO(rwlock_convoy)
    SCENARIO(chain)
    SCENARIO(turns)
    SCENARIO(many_waiters)
    SCENARIO(many_sleepers)
    SCENARIO(kinds)
    SCENARIO(address_space)
    SCENARIO(alone)
    SCENARIO(arena)
    SCENARIO(deadlock)
    return 2;
}
