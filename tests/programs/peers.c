/* Threads that wait for another process, for the seconds of the second argument. */
#include "apart.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

static uint64_t end_ns, wait_ns;
static Threads threads;

HELPER void run(int count, void *(*body)(void *)) {
    ready();
    end_ns = deadline();
    spawn(&threads, count, body);
    join(&threads);
    report("wait_ns", wait_ns);
}

/* Six threads each ask a peer that takes 300 ms. The call has the kind of name that idle ones have. */

#define LINKS 6
static int links[LINKS][2], links_taken;

SITE void *answer_slowly(void *link) {
    for (char byte; read((intptr_t)link, &byte, 1) == 1;) {
        sleep_ns(300 * MS);
        CHECK(write((intptr_t)link, &byte, 1) == 1);
    }
    return NULL;
}

SITE void billing(void) {
    for (int i = 0; i < LINKS; i++) {
        close(links[i][0]);
        detach(answer_slowly, links[i][1]);
    }
}

SITE void getRequest(int link) {
    char byte = 0;
    CHECK(write(link, &byte, 1) == 1 && read(link, &byte, 1) == 1);
}

SITE void *cashier(void *unused) {
    int link = links[__atomic_fetch_add(&links_taken, 1, __ATOMIC_RELAXED)][0];
    while (now_ns() < end_ns) {
        spin_ns(100 * US);
        TIMED(wait_ns, getRequest(link));
    }
    return unused;
}

SITE void checkout(void) {
    for (int i = 0; i < LINKS; i++) {
        CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, links[i]) == 0);
    }
    apart("billing", billing);
    for (int i = 0; i < LINKS; i++) {
        close(links[i][1]);
    }
    run(LINKS, cashier);
}

/* Workers log to stderr under stdio's lock. `ship_logs` is a slow reader for it. */

SITE void log_request(void) { fprintf(stderr, "%0200d\n", 0); }

SITE void *logging_worker(void *unused) {
    while (now_ns() < end_ns) {
        sleep_ns(MS);
        spin_ns(50 * US);
        TIMED(wait_ns, log_request());
    }
    return unused;
}

SITE void log_requests(void) { run(4, logging_worker); }

SITE void ship_logs(void) {
    prctl(PR_SET_NAME, "log-shipper");
    for (char page[4096]; read(0, page, sizeof page) > 0;) {
        sleep_ns(100 * MS);
    }
}

/* An agent keeps reading our smaps_rollup, under mmap_lock, while workers map buffers. */

static char rollup[64];

SITE void scrape(void) {
    char text[4096];
    for (int file; (file = open(rollup, O_RDONLY)) >= 0 && read(file, text, sizeof text) > 0;) {
        close(file);
        sleep_ns(5 * MS);
    }
}

HELPER void *map(size_t size_bytes) {
    return mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

SITE void map_buffer(void) { CHECK(munmap(map(1 << 16), 1 << 16) == 0); }

SITE void *mapping_worker(void *unused) {
    while (now_ns() < end_ns) {
        sleep_ns(2 * MS);
        TIMED(wait_ns, map_buffer());
        spin_ns(50 * US);
    }
    return unused;
}

SITE void map_buffers(void) {
    snprintf(rollup, sizeof rollup, "/proc/%d/smaps_rollup", getpid());
    apart("metrics-agent", scrape);
    size_t size_bytes = 900 << 20;
    void *table = map(size_bytes);
    CHECK(madvise(table, size_bytes, MADV_NOHUGEPAGE) == 0);
    memset(table, 1, size_bytes);
    run(4, mapping_worker);
}

int main(int argc, char **argv) {
    SCENARIO(checkout)
    SCENARIO(log_requests)
    SCENARIO(ship_logs)
    SCENARIO(map_buffers)
    return 2;
}
