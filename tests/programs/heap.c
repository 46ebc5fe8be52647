/* Ways to drive glibc's allocator into its slow paths. */
#include "fixture.h"
#include <malloc.h>
#include <sys/resource.h>

enum { BLOCKS = 1000000, MORE_BLOCKS = 1800000, PAGE = 4096 };

static void *blocks[MORE_BLOCKS];
static uint64_t pause_ns, longest_pause_ns;

SITE void fill_cache(long count) {
    for (long i = 0; i < count; i++) {
        blocks[i] = malloc(40);
    }
}

/* In no order, as a hash table would, so that merging the blocks misses the CPU's caches. */
SITE void drop_cache(long count) {
    for (long i = 0; i < count; i++) {
        free(blocks[i * 7919 % count]);
    }
}

/* Frees more than drop_cache does, but all into the tcache: it is not to blame. */
SITE void recycle_buffer(void) {
    for (int i = 0; i < 3 * BLOCKS; i++) {
        free(keep(malloc(88)));
    }
}

SITE void build_reply(void) {
    uint64_t start = cpu_ns();
    void *reply = keep(malloc(8000));
    uint64_t took_ns = cpu_ns() - start;
    free(reply);
    pause_ns += took_ns;
    longest_pause_ns = took_ns > longest_pause_ns ? took_ns : longest_pause_ns;
}

/* Grows the heap and pins its top, so that trimming plays no part. */
HELPER void warm_up(void) {
    fill_cache(MORE_BLOCKS);
    keep(malloc(2000));
    drop_cache(MORE_BLOCKS);
    free(keep(malloc(8000)));
}

HELPER void report_pauses(void) {
    report("pause_ns", pause_ns);
    report("longest_pause_ns", longest_pause_ns);
}

SITE void consolidate(void) {
    warm_up();
    ready();
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        fill_cache(BLOCKS);
        drop_cache(BLOCKS);
        recycle_buffer();
        build_reply();
    }
    report("pauses", progress);
    report_pauses();
}

SITE void freed_earlier(void) {
    warm_up();
    fill_cache(BLOCKS);
    drop_cache(BLOCKS);
    ready();
    uint64_t elapsed_ns = 0;
    TIMED(elapsed_ns, build_reply());
    report("elapsed_ns", elapsed_ns);
    report_pauses();
}

/* The tcache takes seven blocks and a fastbin the eighth, which the large request merges. */
SITE void short_consolidation(void) {
    void *small[8];
    for (int i = 0; i < 8; i++) {
        small[i] = keep(malloc(24));
    }
    for (int i = 0; i < 8; i++) {
        free(small[i]);
    }
    free(keep(malloc(2000)));
}

/* About 100,000 calls of malloc_consolidate a second. */
SITE void storm(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        short_consolidation();
        spin_ns(9500);
    }
}

/* The same, with one call of about 50 ms in the middle. */
SITE void storm_with_pause(void) {
    warm_up();
    fill_cache(MORE_BLOCKS);
    ready();
    for (int half = 0; half < 2; half++) {
        for (uint64_t end = now_ns() + 2 * SECOND; now_ns() < end; progress++) {
            short_consolidation();
            spin_ns(9500);
        }
        if (half == 0) {
            drop_cache(MORE_BLOCKS);
            build_reply();
        }
    }
    report("calls", progress);
    report_pauses();
}

HELPER void touch(char *block, size_t size) {
    for (size_t offset = 0; offset < size; offset += PAGE) {
        block[offset] = 1;
    }
    keep(block);
}

/* Four megabytes in blocks below the mmap threshold: the heap grows, and is trimmed again. */
SITE void handle_batch(void) {
    enum { COUNT = 64, SIZE = 64 * 1024 };
    for (int i = 0; i < COUNT; i++) {
        touch(blocks[i] = malloc(SIZE), SIZE);
    }
    for (int i = 0; i < COUNT; i++) {
        free(blocks[i]);
    }
}

/* Above the largest threshold that glibc picks by itself, so always a fresh mapping. */
SITE void decode_image(void) {
    char *image = malloc(40 << 20);
    touch(image, 1 << 20);
    free(image);
}

/* Leaves a hole inside the heap, which only malloc_trim gives back. */
SITE void give_back(void) {
    static void *fence;
    char *hole = malloc(100 * 1024);
    fence = fence ? fence : keep(malloc(100 * 1024));
    touch(hole, 100 * 1024);
    free(hole);
    malloc_trim(0);
    sleep_ns(20 * MS);
}

HELPER uint64_t page_faults(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

HELPER void repeat(void (*step)(void)) {
    ready();
    uint64_t faults = page_faults();
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        step();
    }
    report("faults", page_faults() - faults);
    report("calls", progress);
}

SITE void grow_and_shrink(void) { repeat(handle_batch); }
SITE void huge_blocks(void) { repeat(decode_image); }
SITE void explicit_trim(void) { repeat(give_back); }

SITE void *decode_images(void *unused) {
    repeat(decode_image);
    return unused;
}

/* The same in an arena other than the main one. */
SITE void huge_blocks_on_a_thread(void) {
    Threads threads = {0};
    spawn(&threads, 1, decode_images);
    join(&threads);
}

/* Each trim makes thousands of system calls, one for each hole. */
SITE void trim_holes(void) {
    static void *holes[20000];
    for (int i = 0; i < 20000; i++) {
        holes[i] = keep(malloc(16000));
        keep(malloc(300));
    }
    for (int i = 0; i < 20000; i++) {
        free(holes[i]);
    }
    ready();
    uint64_t trim_ns = 0;
    for (int round = 0; round < 10; round++, sleep_ns(200 * MS)) {
        uint64_t before = cpu_ns();
        malloc_trim(0);
        trim_ns += cpu_ns() - before;
    }
    report("trim_ns", trim_ns);
}

enum { INDEXED = 450000 };
static void *index_blocks[INDEXED];

SITE void small_batch(void) {
    void *small[12];
    for (int i = 0; i < 12; i++) small[i] = keep(malloc(24));
    for (int i = 0; i < 12; i++) free(small[i]);
    free(keep(malloc(3000)));
}

SITE void drop_index(void) {
    for (long i = 0; i < INDEXED; i++) free(index_blocks[i * 7919 % INDEXED]);
}

HELPER void serve_batches(void) {
    for (uint64_t end = now_ns() + 3 * SECOND / 2; now_ns() < end; spin_ns(100 * US)) small_batch();
}

/* Thousands of tiny consolidations, and between them a long one with another cause. */
SITE void one_long_pause(void) {
    for (long i = 0; i < INDEXED; i++) index_blocks[i] = malloc(48);
    keep(malloc(48));
    ready();
    serve_batches();
    drop_index();
    keep(malloc(5000));
    serve_batches();
}

enum { DROPPED = 3000000 };
static void *dropped[DROPPED];

SITE void drop_all(void) {
    for (long i = 0; i < DROPPED; i++) free(dropped[i * 7919 % DROPPED]);
}

/* Serves all along, and has one pause of 100 ms or so at the first line. */
SITE void pause_on_request(void) {
    for (long i = 0; i < DROPPED; i++) dropped[i] = malloc(48);
    keep(malloc(48));
    ready();
    serve_batches();
    drop_all();
    uint64_t start_ns = now_ns();
    build_reply();
    report("pause_ns", now_ns() - start_ns);
    for (;;) serve_batches();
}

int main(int argc, char **argv) {
    SCENARIO(consolidate)
    SCENARIO(freed_earlier)
    SCENARIO(one_long_pause)
    SCENARIO(pause_on_request)
    SCENARIO(storm)
    SCENARIO(storm_with_pause)
    SCENARIO(grow_and_shrink)
    SCENARIO(huge_blocks)
    SCENARIO(huge_blocks_on_a_thread)
    SCENARIO(explicit_trim)
    SCENARIO(trim_holes)
    return 2;
}
