/* Loads of known rate and shape. Each runs for the number of seconds in its second argument. */
#include "fixture.h"

/* About 300,000 allocations a second, with work between them. */
#define GAP_NS 3200

SITE void six_tenths(void) { free(keep(malloc(64))); }
SITE void three_tenths(void) { free(keep(malloc(200))); }
SITE void one_tenth(void) { free(keep(malloc(500))); }

SITE void steady(void) {
    ready();
    for (uint64_t end = deadline(); progress % 10 != 0 || now_ns() < end; progress++) {
        int turn = progress % 10;
        (turn < 6 ? six_tenths : turn < 9 ? three_tenths : one_tenth)();
        spin_ns(GAP_NS);
    }
    report("calls", progress);
    report("work_ns", progress * GAP_NS);
}

SITE void now_and_then(void) { free(keep(malloc(32))); }

/* A healthy program: it works a little, allocates a little, and sleeps. */
SITE void calm(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        now_and_then();
        spin_ns(1 * MS);
        sleep_ns(4 * MS);
    }
    report("calls", progress);
}

/* So idle that hundreds fit into an emulated machine. */
SITE void drowsy(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end; sleep_ns(1 * SECOND)) {
        now_and_then();
    }
}

SITE void napping(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end;) {
        sleep_ns(200 * MS);
    }
}

SITE void *background(void *unused) {
    for (uint64_t end = deadline(); now_ns() < end; sleep_ns(1 * MS)) {
        now_and_then();
    }
    return unused;
}

enum { BATCH = 32 };

SITE void hot_loop(void) {
    for (int i = 0; i < BATCH; i++) {
        free(keep(malloc(48)));
    }
}

/* Does nothing but allocate, and measures how much of its time probes take. A probe makes a run
 * of batches many times slower, which tells it from an interrupt or a turn off the CPU. */
SITE void tight(void) {
    Threads threads = {0};
    report("malloc_at", (uintptr_t)malloc);
    ready();
    spawn(&threads, 1, background);
    uint64_t start = now_ns(), end = deadline(), probed_ns = 0, slow_run = 0;
    for (uint64_t before = start, after; before < end; before = after, progress++) {
        hot_loop();
        after = now_ns();
        slow_run = after - before > BATCH * 300 ? slow_run + 1 : 0;
        if (slow_run > 2 && after - before < 1 * MS) {
            probed_ns += after - before;
        }
    }
    report("calls", progress * BATCH);
    report("probed_ns", probed_ns);
    report("elapsed_ns", now_ns() - start);
    join(&threads);
}

SITE void compute(void) {
    for (volatile int i = 0; i < 10000000; i++) {
    }
}

/* Sizes past the tcache, so that nearly all of the time goes to the allocator's internals. */
SITE void shuffle_blocks(void) {
    static void *blocks[1024];
    for (unsigned i = 0; i < 200000; i++) {
        unsigned slot = i * 2654435761u >> 22;
        free(blocks[slot]);
        blocks[slot] = malloc(1100 + i * 37 % 900);
    }
}

SITE void phases(void) {
    ready();
    uint64_t compute_ns = 0, allocate_ns = 0;
    for (uint64_t end = deadline(); now_ns() < end;) {
        uint64_t start = cpu_ns();
        compute();
        uint64_t middle = cpu_ns();
        shuffle_blocks();
        compute_ns += middle - start;
        allocate_ns += cpu_ns() - middle;
    }
    report("compute_ns", compute_ns);
    report("allocate_ns", allocate_ns);
}

static int ping[2], pong[2];

SITE void *echo(void *unused) {
    for (char ball; read(ping[0], &ball, 1) == 1;) {
        CHECK(write(pong[1], &ball, 1) == 1);
    }
    return unused;
}

static inline __attribute__((always_inline)) void play(void) {
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        char ball = 0;
        CHECK(write(ping[1], &ball, 1) == 1 && read(pong[0], &ball, 1) == 1);
    }
    close(ping[1]);
}

/* Does nothing but switch between two threads on one CPU. */
SITE void ping_pong(void) {
    Threads threads = {0};
    CHECK(pipe(ping) == 0 && pipe(pong) == 0);
    pin(pthread_self(), 0);
    spawn(&threads, 1, echo);
    ready();
    play();
    join(&threads);
}

SITE void *count_slowly(void *unused) {
    for (int i = 0; i < 300; i++, sleep_ns(5 * MS)) {
        now_and_then();
    }
    return unused;
}

/* The first thread switches all the time, and a quiet one allocates. */
SITE void busy_leader(void) {
    Threads threads = {0};
    CHECK(pipe(ping) == 0 && pipe(pong) == 0);
    spawn(&threads, 1, echo);
    ready();
    spawn(&threads, 1, count_slowly);
    play();
    join(&threads);
}

int main(int argc, char **argv) {
    SCENARIO(steady)
    SCENARIO(calm)
    SCENARIO(drowsy)
    SCENARIO(napping)
    SCENARIO(tight)
    SCENARIO(phases)
    SCENARIO(ping_pong)
    SCENARIO(busy_leader)
    return 2;
}
