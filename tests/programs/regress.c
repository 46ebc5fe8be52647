/* Two builds of this differ in one site: PARSES is how often it allocates in a round. */
#include "fixture.h"

/* A macro, since an inlined function would be the site of all three. */
#define ALLOCATE(times)               \
    for (int i = 0; i < times; i++) { \
        free(keep(malloc(64)));       \
        spin_ns(3 * US);              \
    }

SITE void parse(void) { ALLOCATE(PARSES); }
SITE void plan(void) { ALLOCATE(5); }
SITE void execute(void) { ALLOCATE(3); }

/* The argument is the number of rounds. */
int main(int argc, char **argv) {
    CHECK(argc == 2);
    ready();
    for (int round = atoi(argv[1]); round > 0; round--) {
        parse();
        plan();
        execute();
    }
    done();
}
