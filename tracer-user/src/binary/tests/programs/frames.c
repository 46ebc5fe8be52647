/* Frames of many shapes. With an argument it ends asleep in a signal handler and in a thread. */
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

struct {
    char padding[0x40];
    pthread_mutex_t lock;
} pool;
static pthread_mutex_t cache_lock;
volatile int done;

KEPT static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

static inline __attribute__((always_inline)) void inlined_sort(int *numbers, int count) {
    qsort(numbers, count, sizeof *numbers, compare); /* the inlined call */
    done++;
}

KEPT static void with_alloca(int count) {
    int *numbers = alloca(count * sizeof *numbers);
    for (int i = 0; i < count; i++) numbers[i] = i * 7 % 5;
    inlined_sort(numbers, count); /* the outer call */
}

KEPT static void with_library(int count) {
    char *text = calloc(1, 200);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    snprintf(text, 200, "%d %s %.2f", count, "text", count / 3.0);
    text = realloc(text, 300000);
    done += strtol(text, NULL, 10);
    free(text);
}

KEPT static void sleeper(void) {
    for (;;) pause();
}

KEPT static void handler(int number) {
    if (write(1, &number, 1) == 1) sleeper();
    done++;
}

KEPT static void realigned(int count, int b, int c, int d, int e, int f, int on_stack) {
    char aligned[64] __attribute__((aligned(64))), sized[count];
    snprintf(aligned, 64, "%p%d", (void *)sized, b + c + d + e + f + on_stack);
    raise(SIGUSR1);
    done++;
}

KEPT static void *worker(void *argument) {
    sleeper();
    return argument;
}

int main(int count, char **arguments) {
    pthread_mutex_lock(&cache_lock);
    pthread_mutex_lock(&pool.lock);
    with_alloca(count + 8);
    with_library(count);
    if (arguments[1]) {
        pthread_t thread;
        pthread_create(&thread, NULL, worker, NULL);
        signal(SIGUSR1, handler);
        realigned(count, 2, 3, 4, 5, 6, 7);
    }
    return 0;
}
