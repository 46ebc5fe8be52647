/* Calls each entry point of the C allocator, so that a static link keeps them all. */
#define _GNU_SOURCE
#include <malloc.h>
#include <stdlib.h>

void *volatile kept;

int main(int count, char **arguments) {
    void *aligned;
    kept = malloc(count);
    kept = realloc(kept, 99 * count);
    free(kept);
    kept = calloc(count, 7);
    kept = aligned_alloc(64, 64 * count);
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    return posix_memalign(&aligned, 64, count) + (arguments == aligned);
}
