/* Waits that must be found among so many switches that the scheduler's hooks cannot stay. */
#include "fixture.h"
#include <semaphore.h>

static Threads threads;
static volatile int stopping;
static sem_t turns[2][2];
static uint64_t wait_ns, held_ns, rally_off_cpu_ns;
static pthread_mutex_t index_lock = PTHREAD_MUTEX_INITIALIZER;

/* Two threads hand a turn back and forth. Each hand-over is one short wait. */
SITE void pass_turn(int pair, int side) {
    spin_ns(4 * US);
    sem_post(&turns[pair][!side]);
    sem_wait(&turns[pair][side]);
    __atomic_fetch_add(&progress, 1, __ATOMIC_RELAXED);
}

/* The first thread and the first of these are a pair, and so are the next two. */
SITE void *rally(void *unused) {
    static int players;
    int player = __atomic_add_fetch(&players, 1, __ATOMIC_RELAXED);
    uint64_t start_ns = now_ns();
    pthread_setname_np(pthread_self(), "rally");
    pin(pthread_self(), 0);
    if (player % 2 == 1) {
        sem_wait(&turns[player / 2][1]);
    }
    while (!stopping) {
        pass_turn(player / 2, player % 2);
    }
    /* Its partner may be waiting for one more turn. */
    sem_post(&turns[player / 2][!(player % 2)]);
    __atomic_fetch_add(&rally_off_cpu_ns, now_ns() - start_ns - cpu_ns(), __ATOMIC_RELAXED);
    return unused;
}

HELPER void play_for(uint64_t ns) {
    for (uint64_t end = now_ns() + ns; now_ns() < end;) {
        pass_turn(0, 0);
    }
}

SITE void search(void) {
    TIMED(wait_ns, pthread_mutex_lock(&index_lock));
    pthread_mutex_unlock(&index_lock);
}

static sem_t held;

SITE void *rebuild(void *unused) {
    pthread_mutex_lock(&index_lock);
    sem_post(&held);
    TIMED(held_ns, sleep_ns(200 * MS));
    pthread_mutex_unlock(&index_lock);
    return keep(unused);
}

HELPER void finish(uint64_t start_ns) {
    stopping = 1;
    sem_post(&turns[0][1]);
    join(&threads);
    report("wait_ns", wait_ns);
    report("held_ns", held_ns);
    report("rally_off_cpu_ns", rally_off_cpu_ns);
    report("short_waits_a_second", progress * SECOND / (now_ns() - start_ns));
}

/* A thread that has short waits all the time waits once for 200 ms. */
SITE void needle(void) {
    pin(pthread_self(), 0);
    ready();
    uint64_t start_ns = now_ns();
    spawn(&threads, 3, rally);
    play_for(1500 * MS);
    spawn(&threads, 1, rebuild);
    sem_wait(&held);
    search();
    play_for(500 * MS);
    finish(start_ns);
}

SITE void update(void) {
    pthread_mutex_lock(&index_lock);
    sleep_ns(600 * US);
    pthread_mutex_unlock(&index_lock);
}

HELPER int last_cpu(void) { return sysconf(_SC_NPROCESSORS_ONLN) - 1; }

SITE void *updater(void *unused) {
    for (pin(pthread_self(), last_cpu()); !stopping; sleep_ns(200 * US)) {
        update();
    }
    return unused;
}

SITE void *searcher(void *unused) {
    for (pin(pthread_self(), last_cpu()); !stopping; sleep_ns(rand() % MS)) {
        search();
    }
    return unused;
}

/* A lock's waits are all shorter than a millisecond, and take a third of one thread's time. */
SITE void lesser_lock(void) {
    ready();
    uint64_t start_ns = now_ns();
    spawn(&threads, 1, updater);
    spawn(&threads, 1, searcher);
    spawn(&threads, 3, rally);
    pin(pthread_self(), 0);
    play_for(deadline() - now_ns());
    finish(start_ns);
}

int main(int argc, char **argv) {
    SCENARIO(needle)
    SCENARIO(lesser_lock)
    return 2;
}
