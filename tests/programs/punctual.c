/* Programs that must not be kept waiting, and that measure how long they were. */
#include "fixture.h"

static volatile int stopping;
static uint64_t longest_ns;

HELPER void note_delay(uint64_t ns) {
    for (uint64_t known = longest_ns; ns > known;) {
        __atomic_compare_exchange_n(&longest_ns, &known, ns, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    }
}

SITE void fill_buffer(void) {
    for (int i = 0; i < 1000; i++) {
        free(keep(malloc(32)));
    }
}

static pthread_barrier_t start;

/* Each millisecond has its work. The backlog is reckoned in the thread's own CPU time, so that a
 * stall of the whole machine does not count. */
SITE void *mix_audio(void *unused) {
    pthread_barrier_wait(&start);
    uint64_t due = now_ns(), backlog_ns = 0;
    for (int tick = 0; tick < 3000 && backlog_ns < SECOND; tick++) {
        uint64_t before = cpu_ns(), now = now_ns();
        due = due + MS > now - backlog_ns ? due + MS : now - backlog_ns;
        sleep_ns(due > now ? due - now : 0);
        fill_buffer();
        backlog_ns += cpu_ns() - before;
        note_delay(backlog_ns);
        backlog_ns = backlog_ns > MS ? backlog_ns - MS : 0;
    }
    return unused;
}

/* A thread on each CPU, at the real-time priority in the second argument. */
SITE void real_time(void) {
    Threads threads = {0};
    cpu_set_t cpus;
    struct sched_param priority = {atoi(argument)};
    CHECK(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
    pthread_barrier_init(&start, NULL, CPU_COUNT(&cpus) + 1);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &cpus)) {
            spawn(&threads, 1, mix_audio);
            pin(threads.ids[threads.count - 1], cpu);
            CHECK(pthread_setschedparam(threads.ids[threads.count - 1], SCHED_FIFO, &priority) == 0);
        }
    }
    ready();
    pthread_barrier_wait(&start);
    join(&threads);
    report("longest_ns", longest_ns);
}

SITE void *watch_clock(void *unused) {
    for (uint64_t before = now_ns(), now; !stopping; before = now) {
        now = now_ns();
        note_delay(now - before);
    }
    return unused;
}

/* It wants the first CPU all the time, from before it is ready. */
SITE void restless(void) {
    Threads threads = {0};
    spawn(&threads, 1, watch_clock);
    pin(threads.ids[0], 0);
    ready();
    stopping = 1;
    join(&threads);
    report("longest_ns", longest_ns);
}

SITE void *await_client(void *unused) {
    free(keep(malloc(100)));
    pause();
    return unused;
}

SITE void *serve_client(void *unused) {
    while (!stopping) {
        uint64_t before = now_ns();
        free(keep(malloc(2000)));
        note_delay(now_ns() - before);
        spin_ns(5 * US);
    }
    return unused;
}

/* One thread works, and 10,000 sleep. */
SITE void multitude(void) {
    Threads threads = {0};
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 << 10);
    for (int i = 0; i < 10000; i++) {
        pthread_t id;
        CHECK(pthread_create(&id, &small, await_client, NULL) == 0);
    }
    ready();
    spawn(&threads, 1, serve_client);
    sleep_ns(deadline() - now_ns());
    stopping = 1;
    join(&threads);
    report("longest_ns", longest_ns);
}

int main(int argc, char **argv) {
    SCENARIO(real_time)
    SCENARIO(restless)
    SCENARIO(multitude)
    return 2;
}
