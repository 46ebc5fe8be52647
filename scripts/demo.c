/* A toy cache server with three faults for stalltrace to find. It runs until it is killed. */
#define _GNU_SOURCE 1
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WORKERS = 4, FIELDS = 2000, SESSIONS = 1000000 };

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long cache_hits;
static void *sessions[SESSIONS];

/* Keeps the compiler from removing an allocation that nothing reads. */
static void use(void *block) { __asm__ volatile("" : : "r"(block) : "memory"); }

/* The first fault: every field of every request is copied to the heap. */
__attribute__((noipa)) static void parse_request(void) {
    for (int field = 0; field < FIELDS; field++) {
        char *copy = malloc(48);
        snprintf(copy, 48, "field-%d=%x", field, field * 31);
        use(copy);
        free(copy);
    }
}

__attribute__((noipa)) static void cache_lookup(void) {
    pthread_mutex_lock(&cache_lock);
    cache_hits++;
    pthread_mutex_unlock(&cache_lock);
    use(&cache_hits);
}

static void *serve_requests(void *unused) {
    pthread_setname_np(pthread_self(), "worker");
    for (;;) {
        parse_request();
        cache_lookup();
        usleep(10000);
    }
    return unused;
}

/* The second: the cache stays locked while it is written to a slow disk. */
__attribute__((noipa)) static void flush_cache(void) {
    pthread_mutex_lock(&cache_lock);
    usleep(40000);
    pthread_mutex_unlock(&cache_lock);
    use(&cache_hits);
}

static void *flush_periodically(void *unused) {
    pthread_setname_np(pthread_self(), "flusher");
    for (;;) {
        usleep(100000);
        flush_cache();
    }
    return unused;
}

__attribute__((noipa)) static void load_sessions(void) {
    for (int i = 0; i < SESSIONS; i++) {
        sessions[i] = malloc(40);
    }
}

/* The third: this fills the fastbins in no order, and the next large request pays for it. */
__attribute__((noipa)) static void expire_sessions(void) {
    for (long i = 0; i < SESSIONS; i++) {
        free(sessions[i * 7919 % SESSIONS]);
    }
}

__attribute__((noipa)) static void build_report(void) {
    char *report = malloc(32 * 1024);
    use(report);
    free(report);
}

int main(void) {
    pthread_t thread;
    for (int i = 0; i < WORKERS; i++) {
        pthread_create(&thread, NULL, serve_requests, NULL);
    }
    pthread_create(&thread, NULL, flush_periodically, NULL);
    for (;;) {
        load_sessions();
        expire_sessions();
        build_report();
        usleep(300000);
    }
}
