/* Threads and processes that wait for a lock and never get it. Each scenario reports as "stuck"
 * how many still wait after the seconds of the second argument. */
#include "fixture.h"
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static int waiting;
static Threads threads;

#define COUNTED(wait)                                        \
    do {                                                     \
        __atomic_fetch_add(&waiting, 1, __ATOMIC_SEQ_CST);   \
        wait;                                                \
        __atomic_fetch_sub(&waiting, 1, __ATOMIC_SEQ_CST);   \
    } while (0)

HELPER int waiters(void) { return __atomic_load_n(&waiting, __ATOMIC_SEQ_CST); }
HELPER void sit_out(void) { sleep_ns(deadline() - now_ns()); }
HELPER int is_running(pid_t child) { return waitpid(child, NULL, WNOHANG) == 0; }

/* A child is forked while another thread holds the log's lock. Nobody can release its copy. */

pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t step;

SITE void rotate_log(void) {
    pthread_mutex_lock(&log_lock);
    pthread_barrier_wait(&step);
    pthread_barrier_wait(&step);
    pthread_mutex_unlock(&log_lock);
}

SITE void *log_keeper(void *unused) {
    rotate_log();
    pause();
    return unused;
}

SITE void log_from_child(void) { pthread_mutex_lock(&log_lock); }

SITE void child_logs(void) {
    pthread_barrier_init(&step, NULL, 2);
    spawn(&threads, 1, log_keeper);
    pthread_barrier_wait(&step);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        log_from_child();
        _exit(0);
    }
    pthread_barrier_wait(&step);
    sleep_ns(100 * MS);
    ready();
    sit_out();
    report("stuck", is_running(child));
}

/* Readers overlap without a gap, so the writer of a default rwlock does not get in. */

pthread_rwlock_t theme_lock = PTHREAD_RWLOCK_INITIALIZER;

SITE void paint_tiles(void) {
    pthread_rwlock_rdlock(&theme_lock);
    sleep_ns(20 * MS);
    pthread_rwlock_unlock(&theme_lock);
}

SITE void *painter(void *unused) {
    for (;;) {
        paint_tiles();
    }
    return unused;
}

SITE void *swap_theme(void *unused) {
    COUNTED(pthread_rwlock_wrlock(&theme_lock));
    pthread_rwlock_unlock(&theme_lock);
    return unused;
}

SITE void repaint(void) {
    ready();
    for (int i = 0; i < 4; i++) {
        spawn(&threads, 1, painter);
        sleep_ns(5 * MS);
    }
    sleep_ns(100 * MS);
    spawn(&threads, 1, swap_theme);
    sit_out();
    report("stuck", waiters());
}

/* Three threads wait, with a timeout of an hour, for a mutex that the main thread keeps. */

pthread_mutex_t config_lock = PTHREAD_MUTEX_INITIALIZER;

SITE void *read_config(void *unused) {
    struct timespec limit = {time(NULL) + 3600, 0};
    COUNTED(pthread_mutex_timedlock(&config_lock, &limit));
    return unused;
}

SITE void reload(void) {
    pthread_mutex_lock(&config_lock);
    spawn(&threads, 3, read_config);
    sleep_ns(100 * MS);
    ready();
    sit_out();
    report("stuck", waiters());
}

/* Three processes write to a file whose inode is locked. The holder is a thread that writes from a
 * page which never arrives, since nobody answers its userfaultfd. */

enum { APPENDERS = 3, PAGE_BYTES = 65536 };
static int journal;
static void *absent_page;

SITE void *write_absent_page(void *unused) {
    CHECK(pwrite(journal, absent_page, PAGE_BYTES, 0) > 0);
    return unused;
}

SITE void hold_inode(void) {
    int faults = syscall(SYS_userfaultfd, 0);
    CHECK(faults >= 0);
    struct uffdio_api api = {.api = UFFD_API};
    CHECK(ioctl(faults, UFFDIO_API, &api) == 0);
    absent_page = mmap(NULL, PAGE_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct uffdio_register region = {.range = {(uintptr_t)absent_page, PAGE_BYTES},
                                     .mode = UFFDIO_REGISTER_MODE_MISSING};
    CHECK(ioctl(faults, UFFDIO_REGISTER, &region) == 0);
    spawn(&threads, 1, write_absent_page);
    struct uffd_msg fault;
    CHECK(read(faults, &fault, sizeof fault) == sizeof fault);
}

SITE void append_entry(void) { CHECK(pwrite(journal, "entry\n", 6, PAGE_BYTES) == 6); }

SITE void append(void) {
    journal = open("/var/tmp", O_TMPFILE | O_WRONLY, 0600);
    CHECK(journal >= 0);
    hold_inode();
    pid_t children[APPENDERS];
    for (int i = 0; i < APPENDERS; i++) {
        CHECK((children[i] = fork()) >= 0);
        if (children[i] == 0) {
            append_entry();
            _exit(0);
        }
    }
    sleep_ns(100 * MS);
    ready();
    sit_out();
    int stuck = 0;
    for (int i = 0; i < APPENDERS; i++) {
        stuck += is_running(children[i]);
    }
    report("stuck", stuck);
}

int main(int argc, char **argv) {
    SCENARIO(child_logs)
    SCENARIO(repaint)
    SCENARIO(reload)
    SCENARIO(append)
    return 2;
}
