/* Two builds of this differ in one site: PARSES is how often it allocates in a round. */
#include "fixture.h"

HELPER void allocate(int times) {
    while (times-- > 0) {
        free(keep(malloc(64)));
        spin_ns(3 * US);
    }
}

SITE void parse(void) { allocate(PARSES); }
SITE void plan(void) { allocate(5); }
SITE void execute(void) { allocate(3); }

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
