/* Blocks whose fate is known. Each function runs 100 times. */
#include "fixture.h"

enum { ROUNDS = 100 };

static volatile size_t too_much = SIZE_MAX / 2;
static void *from_before[ROUNDS];

SITE void temporary(void) { free(keep(malloc(10))); }
SITE void leaks(void) { keep(malloc(1000)); }
SITE void *outer_block(void) { return keep(malloc(20)); }

/* The outer block is freed, but only after another allocation. */
SITE void nested(void) {
    void *outer = outer_block();
    temporary();
    free(outer);
}

SITE void malloc_fails(void) { CHECK(keep(malloc(too_much)) == NULL); }
SITE void realloc_fails(void) { CHECK(keep(realloc(keep(malloc(300)), too_much)) == NULL); }
SITE void realloc_to_zero(void) { CHECK(keep(realloc(keep(malloc(400)), 0)) == NULL); }
SITE void realloc_shrinks(void) { keep(realloc(keep(malloc(900)), 500)); }
SITE void frees_null(void) { free(keep(NULL)); }
SITE void frees_older_block(int round) { free(from_before[round]); }

/* A block past the mmap threshold cannot grow where the small one lay. */
SITE void realloc_moves(void) { keep(realloc(keep(malloc(50)), 200000)); }

SITE void posix_memalign_leaks(void) {
    void *block;
    CHECK(posix_memalign(&block, 64, 640) == 0);
}

SITE void *handed_over(void) { return keep(malloc(77)); }

SITE void *free_elsewhere(void *block) {
    free(block);
    return NULL;
}

int main(void) {
    for (int round = 0; round < ROUNDS; round++) {
        from_before[round] = malloc(60);
    }
    ready();
    for (int round = 0; round < ROUNDS; round++) {
        leaks();
        nested();
        malloc_fails();
        realloc_fails();
        realloc_moves();
        realloc_shrinks();
        realloc_to_zero();
        posix_memalign_leaks();
        frees_null();
        frees_older_block(round);

        pthread_t other;
        CHECK(pthread_create(&other, NULL, free_elsewhere, handed_over()) == 0);
        pthread_join(other, NULL);
    }
    report("rounds", ROUNDS);
    done();
}
