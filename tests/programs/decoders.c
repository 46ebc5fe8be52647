/* Threads meet at the lock of an allocator with one heap: musl's, or jemalloc with one arena.
 * The second argument is the number of seconds. */
#include "fixture.h"
#include <sys/resource.h>

#ifndef SIZE_BYTES
#define SIZE_BYTES 33000
#endif
#define THREADS 8

enum { BLOCKS = 64 };
static uint64_t end_ns;

SITE void decode_message(void) {
    void *blocks[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) {
        blocks[i] = keep(malloc(SIZE_BYTES + i * 8));
    }
    for (int i = 0; i < BLOCKS; i++) {
        free(blocks[i]);
    }
}

SITE void *decoder(void *unused) {
    while (now_ns() < end_ns) {
        decode_message();
    }
    return unused;
}

SITE void decode(void) {
    ready();
    end_ns = deadline();
    Threads threads = {0};
    spawn(&threads, THREADS, decoder);
    join(&threads);
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    report("sleeps", usage.ru_nvcsw);
}

int main(int argc, char **argv) {
    SCENARIO(decode)
    return 2;
}
