/* Readers queue for the index's lock, whose holder waits for the journal's, whose holder flushes a
 * file in the working directory. The second argument is the number of seconds. */
#include "fixture.h"
#include <fcntl.h>

static pthread_mutex_t index_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t journal_lock = PTHREAD_MUTEX_INITIALIZER;
static char pages[8 << 20];
static int journal;
static uint64_t end_ns, wait_ns;

SITE void sync_journal(void) {
    pthread_mutex_lock(&journal_lock);
    CHECK(pwrite(journal, pages, sizeof pages, 0) == sizeof pages && fdatasync(journal) == 0);
    pthread_mutex_unlock(&journal_lock);
}

SITE void insert_key(void) {
    pthread_mutex_lock(&index_lock);
    pthread_mutex_lock(&journal_lock);
    pthread_mutex_unlock(&journal_lock);
    pthread_mutex_unlock(&index_lock);
}

SITE void find_key(void) {
    TIMED(wait_ns, pthread_mutex_lock(&index_lock));
    pthread_mutex_unlock(&index_lock);
}

#define LOOP(name, step)                                   \
    SITE void *name(void *unused) {                        \
        for (; now_ns() < end_ns; sleep_ns(300 * US)) {    \
            step();                                        \
        }                                                  \
        return unused;                                     \
    }
LOOP(syncer, sync_journal)
LOOP(writer, insert_key)
LOOP(reader, find_key)

SITE void serve(void) {
    CHECK((journal = open(".", O_TMPFILE | O_WRONLY, 0600)) >= 0);
    ready();
    end_ns = deadline();
    Threads threads = {0};
    spawn(&threads, 1, syncer);
    spawn(&threads, 1, writer);
    spawn(&threads, 6, reader);
    join(&threads);
    report("wait_ns", wait_ns);
}

int main(int argc, char **argv) {
    SCENARIO(serve)
    return 2;
}
