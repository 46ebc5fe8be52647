/* Threads that block, or cannot run, for known reasons and known times. */
#include "fixture.h"
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/resource.h>

static Threads threads;
static uint64_t sleep_total_ns, wait_ns;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t bell;

SITE void nap(void) { TIMED(sleep_total_ns, sleep_ns(100 * MS)); }
SITE void acquire(void) { TIMED(wait_ns, pthread_mutex_lock(&lock)); }

SITE void *take_turns(void *unused) {
    for (int turn = 0; turn < 5; turn++) {
        acquire();
        nap();
        pthread_mutex_unlock(&lock);
        nap();
    }
    return unused;
}

SITE void known(void) {
    ready();
    spawn(&threads, 4, take_turns);
    join(&threads);
    report("sleep_ns", sleep_total_ns);
    report("wait_ns", wait_ns);
}

static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
static int pipe_ends[2], server, client;

#define THREAD(name, statement)     \
    SITE void *name(void *unused) { \
        statement;                  \
        return unused;              \
    }

HELPER void await_condition(void) {
    pthread_mutex_lock(&lock);
    pthread_cond_wait(&condition, &lock);
    pthread_mutex_unlock(&lock);
}

THREAD(on_condition, await_condition())
THREAD(on_sleep, sleep_ns(500 * MS))
THREAD(on_poll, poll(NULL, 0, 500))
THREAD(on_pipe, CHECK(read(pipe_ends[0], &(char){0}, 1) == 1))
THREAD(on_network, CHECK(recv(server, &(char){0}, 1, 0) == 1))

HELPER void connect_over_loopback(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, &address, size) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, &address, &size) == 0);
    client = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(client, &address, size) == 0);
    server = accept(listener, NULL, NULL);
}

SITE void wake_everyone(void) {
    pthread_cond_signal(&condition);
    CHECK(write(pipe_ends[1], "", 1) == 1 && write(client, "", 1) == 1);
}

/* One thread waits half a second for each reason, and the main thread joins them. */
SITE void reasons(void) {
    CHECK(pipe(pipe_ends) == 0);
    connect_over_loopback();
    ready();
    spawn(&threads, 1, on_sleep);
    spawn(&threads, 1, on_condition);
    spawn(&threads, 1, on_poll);
    spawn(&threads, 1, on_pipe);
    spawn(&threads, 1, on_network);
    pthread_join(threads.ids[0], NULL);
    wake_everyone();
    sleep_ns(20 * MS);
}

SITE void write_through(int file) {
    static char data[1 << 20];
    CHECK(pwrite(file, data, sizeof data, 0) > 0 && fsync(file) == 0);
}

SITE void fault_in(int file) {
    CHECK(posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) == 0);
    volatile char *data = mmap(NULL, 1 << 20, PROT_READ, MAP_SHARED, file, 0);
    CHECK(data[1 << 19] == 0);
    munmap((void *)data, 1 << 20);
}

HELPER uint64_t off_cpu_ns(void (*step)(int), int file) {
    uint64_t start = now_ns(), start_cpu = cpu_ns();
    step(file);
    return now_ns() - start - (cpu_ns() - start_cpu);
}

/* The second argument is a directory on a real disk. */
SITE void disk(void) {
    int file = open(argument, O_TMPFILE | O_RDWR, 0600);
    ready();
    uint64_t writing_ns = 0, faulting_ns = 0;
    for (int round = 0; round < 20; round++) {
        writing_ns += off_cpu_ns(write_through, file);
        faulting_ns += off_cpu_ns(fault_in, file);
    }
    report("write_through", writing_ns);
    report("fault_in", faulting_ns);
}

static volatile int stopping;
static sem_t turns[2][2];
static uint64_t short_waits;

SITE void rare_wait(void) { TIMED(wait_ns, sleep_ns(200 * MS)); }

/* Two threads hand a turn back and forth. Each hand-over is one short wait. */
HELPER void pass_turn(int pair, int side) {
    spin_ns(4 * US);
    sem_post(&turns[pair][!side]);
    sem_wait(&turns[pair][side]);
    __atomic_fetch_add(&short_waits, 1, __ATOMIC_RELAXED);
}

SITE void *rally(void *unused) {
    static int players;
    int player = __atomic_add_fetch(&players, 1, __ATOMIC_RELAXED);
    if (player % 2 == 1) {
        sem_wait(&turns[player / 2][1]);
    }
    while (!stopping) {
        pass_turn(player / 2, player % 2);
    }
    return unused;
}

/* The thread with the long waits also has short ones, and a second pair never pauses. */
SITE void needles(void) {
    pin(pthread_self(), 0);
    ready();
    spawn(&threads, 3, rally);
    uint64_t start = now_ns();
    for (int needle = 0; needle < 10; needle++) {
        for (uint64_t end = now_ns() + 150 * MS; now_ns() < end;) {
            pass_turn(0, 0);
        }
        rare_wait();
    }
    stopping = 1;
    report("wait_ns", wait_ns);
    report("short_waits_a_second", short_waits * SECOND / (now_ns() - start));
}

THREAD(sleep_forever, pause())

SITE void asleep(void) {
    spawn(&threads, 1, sleep_forever);
    sleep_ns(200 * MS);
    ready();
}

THREAD(sleep_for_long, sleep_ns(600 * SECOND))
THREAD(sleep_for_longer, sleep_ns(900 * SECOND))

/* Two groups in the same system call, which only their stacks tell apart. */
SITE void crowd(void) {
    spawn(&threads, 80, sleep_for_long);
    spawn(&threads, 20, sleep_for_longer);
    sleep_ns(200 * MS);
    ready();
}

SITE void *await_bell(void *unused) {
    for (int ring = 0; ring < 10; ring++) {
        TIMED(wait_ns, sem_wait(&bell));
    }
    return unused;
}

/* Each wait ends on another CPU than it began on. A last one never ends. */
SITE void migrating(void) {
    ready();
    spawn(&threads, 1, await_bell);
    for (int ring = 0; ring < 10; ring++) {
        sleep_ns(100 * MS);
        pin(threads.ids[0], ring % 2);
        sem_post(&bell);
    }
    join(&threads);
    report("wait_ns", wait_ns);
    spawn(&threads, 1, sleep_forever);
}

SITE void *crunch(void *unused) {
    uint64_t start = now_ns(), start_cpu = cpu_ns();
    spin_ns(2 * SECOND);
    __atomic_fetch_add(&wait_ns, now_ns() - start - (cpu_ns() - start_cpu), __ATOMIC_RELAXED);
    return unused;
}

/* As many threads as the second argument says share one CPU, and none ever blocks. */
SITE void busy(void) {
    pin(pthread_self(), 0);
    ready();
    spawn(&threads, atoi(argument), crunch);
    join(&threads);
    report("runnable_ns", wait_ns);
}

static uint64_t sleeps;

SITE void *doze(void *unused) {
    struct rusage before, after;
    CHECK(getrusage(RUSAGE_THREAD, &before) == 0);
    for (int turn = 0; turn < 3000; turn++) sleep_ns(3 * MS);
    CHECK(getrusage(RUSAGE_THREAD, &after) == 0);
    __atomic_fetch_add(&sleeps, after.ru_nvcsw - before.ru_nvcsw, __ATOMIC_RELAXED);
    return unused;
}

/* Many short sleeps, which the kernel counts. */
SITE void dozing(void) {
    ready();
    spawn(&threads, 8, doze);
    join(&threads);
    report("sleeps", sleeps);
}

int main(int argc, char **argv) {
    SCENARIO(known)
    SCENARIO(reasons)
    SCENARIO(disk)
    SCENARIO(needles)
    SCENARIO(asleep)
    SCENARIO(crowd)
    SCENARIO(migrating)
    SCENARIO(busy)
    SCENARIO(dozing)
    return 2;
}
