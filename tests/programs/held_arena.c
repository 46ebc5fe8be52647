/* A background thread walks a fragmented heap with the arena locked, and the main thread's malloc
 * waits meanwhile. The second argument is the number of seconds. */
#include "fixture.h"
#include <malloc.h>

enum { SMALL_BLOCKS = 3000000, MIXED_BLOCKS = 60000 };
static void *blocks[SMALL_BLOCKS];
static uint64_t end_ns, held_ns, wait_ns;

/* The block is too large for the thread's cache, so it needs the arena. */
SITE void forward_packet(void) {
    TIMED(wait_ns, free(keep(malloc(3000))));
    sleep_ns(MS);
}

HELPER void serve_beside(void *(*background)(void *)) {
    /* The first requests sort the free blocks into their bins, which is slow. */
    for (int i = 0; i < 200; i++) {
        forward_packet();
    }
    wait_ns = 0;
    ready();
    end_ns = deadline();
    Threads threads = {0};
    spawn(&threads, 1, background);
    while (now_ns() < end_ns) {
        forward_packet();
    }
    join(&threads);
    report("held_ns", held_ns);
    report("wait_ns", wait_ns);
}

SITE void *export_metrics(void *unused) {
    while (sleep_ns(300 * MS), now_ns() < end_ns) {
        TIMED(held_ns, progress += mallinfo2().ordblks);
    }
    return unused;
}

/* Every other block is freed, in an order that makes the walk miss the CPU's caches. */
SITE void metrics(void) {
    for (long i = 0; i < SMALL_BLOCKS; i++) {
        blocks[i] = malloc(150);
    }
    for (long i = 0; i < SMALL_BLOCKS / 2; i++) {
        free(blocks[i * 700001 % (SMALL_BLOCKS / 2) * 2]);
    }
    serve_beside(export_metrics);
}

SITE void *janitor(void *unused) {
    while (sleep_ns(700 * MS), now_ns() < end_ns) {
        TIMED(held_ns, malloc_trim(0));
    }
    return unused;
}

/* Small blocks keep the large free ones apart, so each costs a system call to release. */
SITE void tidy(void) {
    for (int i = 0; i < MIXED_BLOCKS; i++) {
        size_t size = i % 2 ? 200 : 20000;
        blocks[i] = memset(malloc(size), 1, size);
    }
    for (int i = 0; i < MIXED_BLOCKS; i += 2) {
        free(blocks[i]);
    }
    serve_beside(janitor);
}

int main(int argc, char **argv) {
    SCENARIO(metrics)
    SCENARIO(tidy)
    return 2;
}
