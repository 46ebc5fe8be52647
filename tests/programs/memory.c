/* Heaps that grow, or that hold what is free. Each reports glibc's own figures where it has them. */
#include "fixture.h"
#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>

static __thread uint64_t seed = 88172645463325252u;

HELPER uint64_t random_below(uint64_t limit) {
    seed ^= seed << 13, seed ^= seed >> 7, seed ^= seed << 17;
    return seed % limit;
}

/* Outside the heap, and in memory from the start. */
static void **table(size_t count) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    void **pointers = mmap(NULL, count * sizeof(void *), PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(pointers != MAP_FAILED);
    return pointers;
}

/* mallinfo2 has the same figures in wider fields, but only from 2.33. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
static void report_heap(void) {
    struct mallinfo heap = mallinfo();
    report("arena", heap.arena);
    report("mapped", heap.hblkhd);
    report("used", heap.uordblks);
    report("free", heap.fordblks);
    report("fast_chunks", heap.smblks);
    report("fast_bytes", heap.fsmblks);
}

enum { WORKERS = 3 };
static int slot_count = 40000;
static pthread_barrier_t filled;
static volatile int is_churning;

static void replace(void **slot) {
    free(*slot);
    size_t size = random_below(4) ? 8 + random_below(120) : 8 + random_below(3000);
    *slot = memset(malloc(size), 1, size);
}

static void **fill_with_holes(void) {
    void **slots = table(slot_count);
    for (int i = 0; i < 2 * slot_count; i++) replace(&slots[i % slot_count]);
    for (int i = 0; i < slot_count / 2; i++) {
        void **slot = &slots[random_below(slot_count - 100)];
        free(*slot);
        *slot = NULL;
    }
    return slots;
}

static void *holding_worker(void *unused) {
    void **slots = fill_with_holes();
    pthread_barrier_wait(&filled);
    for (;;) {
        for (int i = 0; i < 20 && is_churning; i++) {
            void **slot = &slots[random_below(slot_count)];
            if (*slot) replace(slot);
        }
        sleep_ns(is_churning ? 100 * US : SECOND);
    }
    return unused;
}

/* Four arenas with chunks in every kind of bin, and two blocks with mappings of their own. The
 * argument, if any, is the number of blocks in each. */
SITE void at_rest(void) {
    if (*argument) slot_count = atoi(argument);
    Threads threads = {0};
    pthread_barrier_init(&filled, NULL, WORKERS + 1);
    spawn(&threads, WORKERS, holding_worker);
    keep(malloc(1 << 20));
    keep(malloc(3 << 20));
    fill_with_holes();
    pthread_barrier_wait(&filled);
    ready();
    sleep_ns(is_churning ? 3 * SECOND : SECOND / 2);
    report_heap();
}

SITE void churning(void) {
    is_churning = 1;
    at_rest();
}

static uint64_t resident_bytes(void) {
    char text[128] = {0};
    int file = open("/proc/self/statm", O_RDONLY);
    CHECK(read(file, text, sizeof text - 1) > 0 && close(file) == 0);
    return strtoull(strchr(text, ' '), NULL, 10) * sysconf(_SC_PAGESIZE);
}

/* The argument is "MEGABYTES:BLOCK_BYTES". One block in 64 stays. */
static void fragment(void) {
    size_t size = atoi(strchr(argument, ':') + 1), count = atoll(argument) * 1000000 / size;
    void **blocks = table(count);
    for (size_t i = 0; i < count; i++) blocks[i] = memset(malloc(size), 1, size);
    for (size_t i = 0; i < count; i++) {
        if (i % 64 != 63 && i + 1 < count) free(blocks[i]);
    }
}

/* Trims at the second line. */
SITE void fragmented(void) {
    fragment();
    ready();
    sleep_ns(SECOND);
    say("rested\n");
    await_line();
    uint64_t before = resident_bytes();
    malloc_trim(0);
    report("returned", before - resident_bytes());
}

/* For 5 s, times allocations that take the lock of the address space, as a read of it does. It goes on
 * for a while after its word, so that the end of a recording falls into that time. */
SITE void mapping_beside(void) {
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    fragment();
    free(keep(malloc(64 << 20)));
    ready();
    uint64_t longest_ns = 0;
    do {
        uint64_t start_ns = now_ns();
        free(keep(malloc(64 << 20)));
        uint64_t took_ns = now_ns() - start_ns;
        if (took_ns > longest_ns) longest_ns = took_ns;
        sleep_ns(2 * MS);
        if (++progress == 2000) say("rested\n");
    } while (progress < 2500);
    report("longest_ns", longest_ns);
}

enum { BACKLOG = 1000000 };

/* Pays for its backlog at the second line. The argument is the stride of its frees. */
SITE void backlog(void) {
    void **blocks = table(BACKLOG);
    for (long i = 0; i < BACKLOG; i++) blocks[i] = malloc(48);
    keep(malloc(48));
    for (long i = 0; i < BACKLOG; i++) free(blocks[i * atol(argument) % BACKLOG]);
    ready();
    sleep_ns(SECOND / 2);
    say("rested\n");
    await_line();
    uint64_t start_ns = cpu_ns();
    keep(malloc(5000));
    report("pause_ns", cpu_ns() - start_ns);
}

enum { CACHED = 10000, MOST_LEAKS = 1 << 18 };
static enum { DISTINCT, ALIKE, ZEROS, WRITTEN, NONE } contents;
static uint64_t leaked_bytes, leaks;
static uint64_t **leaked;
static void **cache;

HELPER void *filled_block(void) {
    size_t size = 32 + random_below(1969);
    uint64_t *block = memset(malloc(size), 7, size);
    if (contents != ALIKE) *block = ++progress;
    return keep(block);
}

SITE void remember_session(void) {
    uint64_t *block = leaked[leaks++ % MOST_LEAKS] = filled_block();
    if (contents == ZEROS) memset(block, 0, malloc_usable_size(block));
    leaked_bytes += malloc_usable_size(block);
}

SITE void *parse_request(void) { return filled_block(); }

SITE void refresh_cache(void **slot) {
    free(*slot);
    *slot = filled_block();
}

/* Leaks about 4 MB a second, beside ten temporaries and one turn of a cache for each leak. */
static void serve(void) {
    cache = table(CACHED), leaked = (uint64_t **)table(MOST_LEAKS);
    for (int i = 0; i < 20 * CACHED; i++) refresh_cache(&cache[random_below(CACHED)]);
    ready();
    uint64_t start_ns = now_ns(), served = 0;
    for (uint64_t end = deadline(); now_ns() < end; sleep_ns(MS / 2)) {
        for (; served < (now_ns() - start_ns) / (250 * US); served++) {
            void *temporaries[10];
            for (int i = 0; i < 10; i++) temporaries[i] = parse_request();
            if (contents != NONE) remember_session();
            refresh_cache(&cache[random_below(CACHED)]);
            for (int i = 0; i < 10; i++) free(temporaries[i]);
            for (int i = 0; i < 50 && contents == WRITTEN; i++) ++*leaked[random_below(leaks) % MOST_LEAKS];
        }
    }
    report("bytes_per_s", leaked_bytes * 1000 / ((now_ns() - start_ns) / MS));
}

SITE void leak(void) { contents = DISTINCT, serve(); }
SITE void leak_alike(void) { contents = ALIKE, serve(); }
SITE void leak_zeros(void) { contents = ZEROS, serve(); }
SITE void leak_written(void) { contents = WRITTEN, serve(); }
SITE void no_leak(void) { contents = NONE, serve(); }

SITE void *new_buffer(size_t size) { return keep(memset(malloc(size), 1, size)); }
SITE void keep_snapshot(void) { new_buffer(80000); }
SITE void send_reply(void) { free(new_buffer(100000)); }
SITE void read_header(void) { free(new_buffer(64)); }

/* One block in 5,000 is large and leaks, through a function that the others use too. */
SITE void leak_large(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end; spin_ns(4 * US)) {
        read_header();
        if (++progress % 1000 == 0) send_reply();
        if (progress % 5000 == 0) keep_snapshot();
    }
}

static uint64_t *volatile queue[MOST_LEAKS];

SITE void read_record(void) {
    uint64_t *record = memset(malloc(4096), 1, 4096);
    *record = ++progress;
    queue[leaks++ % MOST_LEAKS] = record;
}

static void *store_records(void *unused) {
    for (uint64_t next = 0;; spin_ns(250 * US)) {
        if (queue[next % MOST_LEAKS]) free(queue[next++ % MOST_LEAKS]);
    }
    return unused;
}

/* Nothing leaks: a producer outruns its consumer. */
SITE void lagging(void) {
    Threads threads = {0};
    spawn(&threads, 1, store_records);
    ready();
    for (uint64_t start_ns = now_ns(), end = deadline(); now_ns() < end; sleep_ns(2 * MS)) {
        while (leaks < (now_ns() - start_ns) / (100 * US)) read_record();
    }
}

SITE void warm_pool(char *pages) { memset(pages, 1, 1 << 16); }

/* Fills memory that it mapped itself. */
SITE void warming(void) {
    char *pool = mmap(NULL, 1 << 30, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ready();
    for (uint64_t end = deadline(); now_ns() < end; sleep_ns(5 * MS)) warm_pool(pool + (progress++ << 16));
}

int main(int argc, char **argv) {
    SCENARIO(at_rest)
    SCENARIO(churning)
    SCENARIO(fragmented)
    SCENARIO(mapping_beside)
    SCENARIO(backlog)
    SCENARIO(leak)
    SCENARIO(leak_alike)
    SCENARIO(leak_zeros)
    SCENARIO(leak_written)
    SCENARIO(leak_large)
    SCENARIO(lagging)
    SCENARIO(no_leak)
    SCENARIO(warming)
    return 2;
}
