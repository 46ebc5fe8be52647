/* A calm server, whose threads all stall at each line on stdin, for the milliseconds in the argument. */
#include "fixture.h"

static pthread_rwlock_t config_lock = PTHREAD_RWLOCK_INITIALIZER;

SITE void handle_request(void) {
    pthread_rwlock_rdlock(&config_lock);
    pthread_rwlock_unlock(&config_lock);
    spin_ns(50 * US);
}

SITE void *serve(void *unused) {
    for (;;) {
        sleep_ns(5 * MS);
        handle_request();
    }
    return unused;
}

SITE void reload_config(uint64_t ns) {
    pthread_rwlock_wrlock(&config_lock);
    say("stalled\n");
    sleep_ns(ns);
    pthread_rwlock_unlock(&config_lock);
}

int main(int argc, char **argv) {
    Threads threads = {0};
    CHECK(argc == 2);
    spawn(&threads, 4, serve);
    ready();
    do {
        reload_config(atol(argv[1]) * MS);
    } while (await_line());
    return 0;
}
