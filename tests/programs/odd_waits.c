/* Waits that take other ways through the C library or the kernel than the usual ones. */
#include "fixture.h"
#include <fcntl.h>
#include <linux/io_uring.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>

static Threads threads;
static pthread_mutex_t motor_lock, sensor_lock;

static int arrived;
static pid_t tids[2];

HELPER void take_both(pthread_mutex_t *first, pthread_mutex_t *second) {
    pin(pthread_self(), first == &motor_lock);
    pthread_mutex_lock(first);
    int place = __atomic_fetch_add(&arrived, 1, __ATOMIC_SEQ_CST);
    tids[place] = syscall(SYS_gettid);
    while (__atomic_load_n(&arrived, __ATOMIC_SEQ_CST) < 2) {
    }
    spin_ns(rand() % (2 * US));
    pthread_mutex_lock(second);
    keep(first);
}

SITE void *steer(void *unused) {
    take_both(&motor_lock, &sensor_lock);
    return unused;
}

SITE void *calibrate(void *unused) {
    take_both(&sensor_lock, &motor_lock);
    return unused;
}

/* The kernel refuses a lock that would close a cycle, and glibc then sleeps on another word. */
HELPER int was_refused(pid_t tid) {
    char path[64];
    void *word = NULL;
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", tid);
    FILE *file = fopen(path, "r");
    int call = -1, found = file ? fscanf(file, "%d %p", &call, &word) : 0;
    CHECK(!file || fclose(file) == 0);
    return found == 2 && call == SYS_futex && word != &motor_lock && word != &sensor_lock;
}

/* A deadlock of mutexes that lend their holder the waiter's priority. It starts anew until as many
 * threads are refused as its argument says. */
SITE void inheriting(void) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT);
    pthread_mutex_init(&motor_lock, &kind);
    pthread_mutex_init(&sensor_lock, &kind);
    srand(now_ns());
    spawn(&threads, 1, steer);
    spawn(&threads, 1, calibrate);
    sleep_ns(5 * MS);
    if (was_refused(tids[0]) + was_refused(tids[1]) != atoi(argument)) {
        CHECK(execl("/proc/self/exe", "odd_waits", "inheriting", argument, NULL) == 0);
    }
    sleep_ns(200 * MS);
    ready();
}

/* Each wait is for another lock, which this thread holds itself, and ends by a timeout. */
SITE void countless(void) {
    static pthread_mutex_t rows[30000];
    ready();
    for (size_t row = 0; row < sizeof rows / sizeof *rows; row++) {
        uint64_t end = read_clock(CLOCK_REALTIME) + 20 * US;
        pthread_mutex_lock(&rows[row]);
        CHECK(pthread_mutex_timedlock(&rows[row], &(struct timespec){end / SECOND, end % SECOND}));
    }
}

static const char *const FILES[] = {"index.lock", "journal.lock"};
static int held[2];

SITE void *release_files(void *unused) {
    for (int i = 0; i < 2; i++) {
        sleep_ns(300 * MS);
        flock(held[i], LOCK_UN);
    }
    return unused;
}

/* It waits for two files in turn, on one descriptor. The second argument is their directory. */
SITE void two_files(void) {
    CHECK(chdir(argument) == 0);
    for (int i = 0; i < 2; i++) {
        held[i] = open(FILES[i], O_CREAT | O_RDWR, 0600);
        CHECK(flock(held[i], LOCK_EX) == 0);
    }
    ready();
    spawn(&threads, 1, release_files);
    for (int i = 0; i < 2; i++) {
        int file = open(FILES[i], O_RDWR);
        CHECK(flock(file, LOCK_EX) == 0);
        close(file);
    }
    join(&threads);
}

/* Has io_uring's workers read from /dev/zero. All entries are alike, so none is filled in twice. */
SITE void ring_workers(void) {
    static char buffer[1 << 20];
    struct io_uring_params about = {0};
    int ring = syscall(SYS_io_uring_setup, 1, &about), access = PROT_READ | PROT_WRITE;
    CHECK(ring >= 0);
    char *queues = mmap(NULL, 4096, access, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entry = mmap(NULL, sizeof *entry, access, MAP_SHARED, ring, IORING_OFF_SQES);
    *entry = (struct io_uring_sqe){.opcode = IORING_OP_READ, .flags = IOSQE_ASYNC};
    entry->fd = open("/dev/zero", O_RDONLY);
    entry->addr = (uintptr_t)buffer;
    entry->len = sizeof buffer;
    ready();
    for (uint64_t end = deadline(); now_ns() < end; sleep_ns(1 * MS)) {
        __atomic_fetch_add((unsigned *)(queues + about.sq_off.tail), 1, __ATOMIC_RELEASE);
        CHECK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
        __atomic_fetch_add((unsigned *)(queues + about.cq_off.head), 1, __ATOMIC_RELEASE);
    }
}

int main(int argc, char **argv) {
    SCENARIO(inheriting)
    SCENARIO(countless)
    SCENARIO(two_files)
    SCENARIO(ring_workers)
    return 2;
}
