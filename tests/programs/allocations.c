/* Allocations that are hard to sample. Each load runs for the seconds in its second argument, and
 * reports the calls and bytes of each of its sites. */
#include "fixture.h"
#include <sys/wait.h>

#define main demo_main
#include "../../scripts/demo.c"
#undef main

#define REPORT(site, calls, size_bytes) \
    (report("calls_" #site, calls), report("bytes_" #site, (calls) * (size_bytes)))

/* Work that takes longer under a probe, as a spin until some time does not. */
HELPER void work(int steps) {
    for (int step = 0; step < steps; step++) {
        keep(NULL);
    }
}

SITE void small_field(void) { free(keep(malloc(48))); }
SITE void large_field(void) { free(keep(malloc(480))); }
SITE void export_table(void) { free(keep(malloc(8 << 20))); }

SITE void demo(void) {
    Threads threads = {0};
    spawn(&threads, WORKERS, serve_requests);
    spawn(&threads, 1, flush_periodically);
    load_sessions(), expire_sessions(), build_report();
    ready();
    uint64_t requests_before = __atomic_load_n(&cache_hits, __ATOMIC_RELAXED);
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        sleep_ns(300 * MS);
        load_sessions(), expire_sessions(), build_report();
    }
    uint64_t requests = __atomic_load_n(&cache_hits, __ATOMIC_RELAXED) - requests_before;
    REPORT(load_sessions, progress * SESSIONS, 40);
    REPORT(parse_request, requests * FIELDS, 48);
}

enum { ROWS = 500000 };
static void *rows[ROWS];

SITE void fill_rows(void) {
    for (int row = 0; row < ROWS; row++) rows[row] = malloc(200);
}

SITE void clear_rows(void) {
    for (int row = 0; row < ROWS; row++) free(rows[row]);
}

/* A trickle, and every 400 ms a tight loop that allocates more than all of it. */
SITE void bulk_load(void) {
    uint64_t fields = 0;
    fill_rows(), clear_rows();
    ready();
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        fill_rows(), clear_rows();
        for (uint64_t next = now_ns() + 400 * MS; now_ns() < next; fields++) {
            small_field(), spin_ns(4 * US);
        }
    }
    REPORT(fill_rows, progress * ROWS, 200);
    REPORT(small_field, fields, 48);
}

/* One call in 25,000 has two fifths of the bytes. */
SITE void rare_large(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end; spin_ns(3 * US)) {
        large_field();
        if (++progress % 25000 == 0) export_table();
    }
    REPORT(large_field, progress, 480);
    REPORT(export_table, progress / 25000, 8 << 20);
}

/* From its third second on, or from the start if there is a `period_ns`, it has bursts of 100 ms. */
HELPER void in_bursts(uint64_t period_ns, int burst_steps, int allocates_between) {
    uint64_t in_burst = 0, between = 0;
    ready();
    uint64_t start = now_ns() + (period_ns ? 0 : 3 * SECOND);
    for (uint64_t end = deadline(), now; (now = now_ns()) < end;) {
        if (now >= start && (period_ns ? (now - start) % period_ns : now - start) < 100 * MS) {
            for (int call = 0; call < 20; call++, in_burst++) work(burst_steps), large_field();
        } else {
            work(50000);
            if (allocates_between) small_field(), between++;
        }
    }
    REPORT(large_field, in_burst, 480);
    REPORT(small_field, between, 48);
}

SITE void bursts(void) { in_bursts(SECOND, 3000, 1); }
SITE void lone_burst(void) { in_bursts(0, 3000, 0); }
SITE void tight_burst(void) { in_bursts(0, 0, 1); }

/* Most calls come from a tight loop, and most of the time goes to another that allocates a little. */
SITE void phases(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        for (int call = 0; call < 60000; call++) small_field();
        for (int call = 0; call < 2000; call++) work(6000), large_field();
    }
    REPORT(small_field, progress * 60000, 48);
    REPORT(large_field, progress * 2000, 480);
}

/* Each child makes ten calls, and ends. */
SITE void children(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        pid_t child = fork();
        if (child == 0) {
            for (int call = 0; call < 10; call++) small_field();
            _exit(0);
        }
        CHECK(waitpid(child, NULL, 0) == child);
        sleep_ns(500 * US);
    }
    REPORT(small_field, progress * 10, 48);
}

SITE void large_by_malloc(void) { free(keep(malloc(1 << 16))); }
SITE void huge_by_malloc(void) { free(keep(malloc(1 << 20))); }
SITE void large_by_calloc(void) { free(keep(calloc(1 << 10, 1 << 6))); }
SITE void large_by_realloc(void) { free(keep(realloc(keep(NULL), 1 << 16))); }
SITE void large_by_alignment(void) { free(keep(aligned_alloc(4096, 1 << 16))); }

/* 200 large requests by each entry point, once small ones have made `malloc` too hot to stay probed. */
SITE void large_requests(void) {
    /* Up to glibc 2.33, the first call of an entry point calls it again. */
    large_by_realloc(), large_by_alignment();
    ready();
    for (int round = -200; round < 200; round++) {
        for (uint64_t next = now_ns() + 3 * MS; now_ns() < next; spin_ns(2 * US)) small_field();
        if (round >= 0) {
            large_by_malloc(), huge_by_malloc(), large_by_calloc();
            large_by_realloc(), large_by_alignment();
        }
    }
}

int main(int argc, char **argv) {
    SCENARIO(demo)
    SCENARIO(bulk_load)
    SCENARIO(rare_large)
    SCENARIO(bursts)
    SCENARIO(lone_burst)
    SCENARIO(tight_burst)
    SCENARIO(phases)
    SCENARIO(children)
    SCENARIO(large_requests)
    return 2;
}
