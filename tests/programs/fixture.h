/* What the test programs share.
 *
 * A program prints "ready", waits for a line on stdin, works, prints what it measured of itself
 * as "NAME NUMBER" lines, prints "done", and exits when stdin closes. None of that allocates. */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* A function that stays one frame, under its own name. */
#define SITE __attribute__((noipa)) static
#define HELPER __attribute__((always_inline)) static inline
#define US UINT64_C(1000)
#define MS (1000 * US)
#define SECOND (1000 * MS)

#define CHECK(condition)                                                    \
    do {                                                                    \
        if (!(condition)) {                                                 \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            _exit(1);                                                       \
        }                                                                   \
    } while (0)

/* In main: runs the function that the first argument names. */
#define SCENARIO(name)                             \
    if (argc > 1 && strcmp(argv[1], #name) == 0) { \
        argument = argc > 2 ? argv[2] : "";        \
        name();                                    \
        done();                                    \
        return 0;                                  \
    }

/* The second argument. */
__attribute__((unused)) static const char *argument;

/* Counts units of work. Tests and benchmarks read it from outside. */
static volatile uint64_t progress;

/* Keeps the compiler from removing an allocation that nothing reads. */
HELPER void *keep(void *block) {
    __asm__ volatile("" : : "r"(block) : "memory");
    return block;
}

HELPER uint64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

HELPER uint64_t now_ns(void) { return read_clock(CLOCK_MONOTONIC); }
HELPER uint64_t cpu_ns(void) { return read_clock(CLOCK_THREAD_CPUTIME_ID); }

/* When to stop, if the second argument is a number of seconds. */
HELPER uint64_t deadline(void) { return now_ns() + (uint64_t)(atof(argument) * SECOND); }

HELPER void spin_ns(uint64_t ns) {
    for (uint64_t end = now_ns() + ns; now_ns() < end;) {
    }
}

HELPER void sleep_ns(uint64_t ns) {
    struct timespec time = {(time_t)(ns / SECOND), (long)(ns % SECOND)};
    nanosleep(&time, NULL);
}

/* Adds the time that a statement takes to a total that threads share. */
#define TIMED(total, statement)                                             \
    do {                                                                    \
        uint64_t start_ns = now_ns();                                       \
        statement;                                                          \
        __atomic_fetch_add(&(total), now_ns() - start_ns, __ATOMIC_RELAXED); \
    } while (0)

HELPER void say(const char *text) { CHECK(write(1, text, strlen(text)) > 0); }

HELPER void report(const char *name, uint64_t value) {
    char line[128];
    snprintf(line, sizeof line, "%s %lu\n", name, (unsigned long)value);
    say(line);
}

/* Returns 0 once stdin is closed. */
HELPER int await_line(void) {
    char newline;
    return read(0, &newline, 1) == 1;
}

HELPER void ready(void) {
    /* The first reading faults the clock's page in, and may wait for mmap_lock to do so. */
    now_ns();
    report("pid", getpid());
    report("progress_at", (uintptr_t)&progress);
    say("ready\n");
    await_line();
}

HELPER void done(void) {
    say("done\n");
    while (await_line()) {
    }
}

typedef struct {
    int count;
    pthread_t ids[128];
} Threads;

HELPER void spawn(Threads *threads, int count, void *(*body)(void *)) {
    while (count-- > 0) {
        CHECK(pthread_create(&threads->ids[threads->count++], NULL, body, NULL) == 0);
    }
}

HELPER void join(Threads *threads) {
    while (threads->count > 0) {
        CHECK(pthread_join(threads->ids[--threads->count], NULL) == 0);
    }
}

HELPER void pin(pthread_t thread, int cpu) {
    cpu_set_t cpus = {0};
    CPU_SET(cpu, &cpus);
    CHECK(pthread_setaffinity_np(thread, sizeof cpus, &cpus) == 0);
}
