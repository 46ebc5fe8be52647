/* Page faults in known numbers. */
#include "fixture.h"
#include <sys/mman.h>

enum { PAGE = 4096, MOST_PAGES = 20000 };

static volatile char *pages;

HELPER void begin(void) {
    void *area =
        mmap(NULL, MOST_PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(area != MAP_FAILED);
    madvise(area, MOST_PAGES * PAGE, MADV_NOHUGEPAGE);
    /* A guest's first touch of a page faults on its host too, and would make a burst ten times as long. */
    memset(area, 1, MOST_PAGES * PAGE);
    CHECK(madvise(area, MOST_PAGES * PAGE, MADV_DONTNEED) == 0);
    pages = area;
    ready();
}

HELPER void fault(int first, int count) {
    for (int page = first; page < first + count; page++) {
        pages[page * PAGE] = 1;
    }
}

SITE void sixteen_pages(void) { fault(0, 16); }
SITE void five_pages(void) { fault(16, 5); }
SITE void one_page(int page) { fault(page, 1); }
SITE void all_pages(void) { fault(0, MOST_PAGES); }

/* A round has 21 faults, so that a sampler with a period of 3 or 7 would fall into step. */
SITE void storm(void) {
    begin();
    for (uint64_t end = deadline(); now_ns() < end; progress++) {
        sixteen_pages();
        five_pages();
        CHECK(madvise((void *)pages, 21 * PAGE, MADV_DONTNEED) == 0);
    }
    report("faults", 21 * progress);
}

SITE void trickle(void) {
    begin();
    for (int page = 0; page < 30; page++, sleep_ns(40 * MS)) {
        one_page(page);
    }
}

SITE void burst(void) {
    begin();
    sleep_ns(500 * MS);
    all_pages();
    sleep_ns(500 * MS);
    report("faults", MOST_PAGES);
}

int main(int argc, char **argv) {
    SCENARIO(storm)
    SCENARIO(trickle)
    SCENARIO(burst)
    return 2;
}
