/* A shared library. NAME is the exported function that allocates. */
#include <stdlib.h>

static void hidden_helper(void);

void NAME(void) { hidden_helper(); }

/* With -fno-toplevel-reorder it lies right after the exported function. */
__attribute__((noipa)) static void hidden_helper(void) {
    void *volatile block = malloc(24);
    free(block);
}

void plugin_entry(void) { NAME(); }
