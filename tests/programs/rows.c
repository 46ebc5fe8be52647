/* Two threads walk over 7,500 rows, each with a mutex of its own, and keep meeting. No one mutex is
 * waited for long. The second argument is the number of seconds. */
#include "fixture.h"

enum { ROWS = 7500 };
static pthread_mutex_t rows[ROWS];
static uint64_t end_ns, wait_ns;

SITE void update_row(uint64_t row) {
    TIMED(wait_ns, pthread_mutex_lock(&rows[row]));
    spin_ns(100 * US);
    pthread_mutex_unlock(&rows[row]);
}

SITE void *worker(void *unused) {
    while (now_ns() < end_ns) {
        update_row(now_ns() / (400 * US) % ROWS);
        spin_ns(30 * US);
    }
    return unused;
}

SITE void walk(void) {
    ready();
    end_ns = deadline();
    Threads threads = {0};
    spawn(&threads, 2, worker);
    /* On one CPU they would take turns, and never meet. */
    pin(threads.ids[0], 0);
    pin(threads.ids[1], 1);
    join(&threads);
    report("wait_ns", wait_ns);
}

int main(int argc, char **argv) {
    SCENARIO(walk)
    return 2;
}
