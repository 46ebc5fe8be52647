/* Eight threads allocate known amounts in every way that C has. Half predate the attach. */
#include "fixture.h"
#include <malloc.h>

enum { THREADS = 8, ROUNDS = 250 };

static pthread_barrier_t start;

SITE void by_malloc(void) { free(keep(malloc(100))); }
SITE void by_calloc(void) { free(keep(calloc(3, 40))); }
SITE void by_strdup(void) { free(keep(strdup("sixteen letters!"))); }
SITE void by_aligned_alloc(void) { free(keep(aligned_alloc(64, 192))); }
SITE void by_memalign(void) { free(keep(memalign(128, 300))); }

SITE void by_realloc(void) {
    void *small = keep(realloc(keep(NULL), 50));
    free(keep(realloc(small, 5000)));
}

SITE void by_posix_memalign(void) {
    void *block;
    CHECK(posix_memalign(&block, 256, 700) == 0);
    free(keep(block));
}

SITE void frees_null(void) { free(keep(NULL)); }

#ifdef MALLOCX
#include <jemalloc/jemalloc.h>

SITE void by_mallocx(void) {
    void *small = keep(mallocx(64, MALLOCX_ALIGN(64)));
    sdallocx(keep(rallocx(small, 4096, 0)), 4096, 0);
    dallocx(keep(mallocx(40, 0)), 0);
}
#else
HELPER void by_mallocx(void) {}
#endif

SITE void *worker(void *unused) {
    pthread_barrier_wait(&start);
    for (int round = 0; round < ROUNDS; round++) {
        by_malloc();
        by_calloc();
        by_realloc();
        by_strdup();
        by_aligned_alloc();
        by_memalign();
        by_posix_memalign();
        by_mallocx();
        frees_null();
    }
    return unused;
}

int main(void) {
    Threads threads = {0};
#ifdef HAS_HOOKS
    /* The first call enters memalign a second time, from the hook that sets the allocator up. */
    by_memalign();
#endif
    pthread_barrier_init(&start, NULL, THREADS);
    spawn(&threads, THREADS / 2, worker);
    ready();
    spawn(&threads, THREADS / 2, worker);
    join(&threads);
    by_malloc();
    report("rounds", THREADS * ROUNDS);
    done();
}
