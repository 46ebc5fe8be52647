/* More threads than CPUs, in each other's way for the seconds of the second argument. */
#include "fixture.h"
#include <sys/resource.h>

static uint64_t end_ns, wait_ns;
static Threads threads;

HELPER void run(void *(*body)(void *)) {
    long count = 4 * sysconf(_SC_NPROCESSORS_ONLN);
    ready();
    end_ns = deadline();
    spawn(&threads, count < 128 ? count : 128, body);
    join(&threads);
    report("wait_ns", wait_ns);
}

/* They spin behind a holder that has been preempted. */

pthread_spinlock_t stats_lock;

SITE void update_stats(void) {
    TIMED(wait_ns, pthread_spin_lock(&stats_lock));
    spin_ns(10 * US);
    pthread_spin_unlock(&stats_lock);
}

SITE void *counter(void *unused) {
    while (now_ns() < end_ns) {
        update_stats();
        spin_ns(10 * US);
    }
    return unused;
}

SITE void spinlock(void) {
    pthread_spin_init(&stats_lock, PTHREAD_PROCESS_PRIVATE);
    run(counter);
}

/* The C library has one lock for all conversions of time. */

SITE void stamp_line(time_t time) {
    struct tm parts;
    keep(localtime_r(&time, &parts));
}

HELPER uint64_t sleeps(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

SITE void *logger(void *unused) {
    for (time_t line = 0; line % 100 || now_ns() < end_ns; line++) {
        stamp_line(2500000000 + line * 40000 % 900000000);
    }
    return unused;
}

SITE void local_time(void) {
    setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3", 1);
    stamp_line(0);
    run(logger);
    report("sleeps", sleeps());
}

/* They share nothing but the CPUs, and nine tenths of their work is in one function. */

HELPER void churn(uint64_t rounds) {
    for (volatile uint64_t state = 1; rounds-- > 0;) {
        state = state * 31 + 7;
    }
}

SITE void hash_password(void) { churn(900000); }
SITE void render_reply(void) { churn(100000); }

SITE void *greeter(void *unused) {
    uint64_t start_ns = now_ns();
    while (now_ns() < end_ns) {
        hash_password();
        render_reply();
    }
    __atomic_fetch_add(&wait_ns, now_ns() - start_ns - cpu_ns(), __ATOMIC_RELAXED);
    return unused;
}

SITE void log_in(void) { run(greeter); }

/* Each job wakes all 48 workers, and 47 go back to sleep. */

pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t queue_filled = PTHREAD_COND_INITIALIZER;
static uint64_t queued, wakeups;

SITE void post_job(void) {
    pthread_mutex_lock(&queue_lock);
    queued++;
    pthread_cond_broadcast(&queue_filled);
    pthread_mutex_unlock(&queue_lock);
}

SITE void take_job(void) {
    pthread_mutex_lock(&queue_lock);
    for (; !queued; wakeups++) {
        pthread_cond_wait(&queue_filled, &queue_lock);
    }
    queued--;
    pthread_mutex_unlock(&queue_lock);
}

SITE void *worker(void *unused) {
    for (;; spin_ns(10 * US)) {
        take_job();
    }
    return unused;
}

SITE void herd(void) {
    spawn(&threads, 48, worker);
    ready();
    for (end_ns = deadline(); now_ns() < end_ns; progress++) {
        post_job();
        sleep_ns(200 * US);
    }
    report("wakeups_per_job", __atomic_load_n(&wakeups, __ATOMIC_RELAXED) / progress);
}

int main(int argc, char **argv) {
    SCENARIO(spinlock)
    SCENARIO(local_time)
    SCENARIO(log_in)
    SCENARIO(herd)
    return 2;
}
