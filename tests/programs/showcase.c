/* Something for every part of a report, under names that would harm a careless viewer.
 *
 * `phases` allocates in early(), contends for a lock, pauses, and allocates in late().
 * `steady` contends until it is killed. */
#include "fixture.h"

#define CACHED 500

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t turn;
static void *cache[CACHED];
static int rounds = 10;

/* An inlined function would be the site of all these calls. */
#define CHURN(calls)            \
    while ((calls)-- > 0) {     \
        free(keep(malloc(48))); \
    }

/* Not static, or the debug information would have only their names in C. */
void markup(int calls) __asm__("\"f</script><img src=x onerror=alert(1)>]]>&\"");
void escapes(int calls) __asm__("\"\033]0;owned\007\033[2J\"");

__attribute__((noipa)) void markup(int calls) { CHURN(calls) }
__attribute__((noipa)) void escapes(int calls) { CHURN(calls) }
SITE void early(int calls) { CHURN(calls) }
SITE void late(int calls) { CHURN(calls) }

SITE void evict(void) {
    pthread_mutex_lock(&cache_lock);
    pthread_barrier_wait(&turn);
    sleep_ns(100 * MS);
    pthread_mutex_unlock(&cache_lock);
}

SITE void lookup(void) {
    pthread_barrier_wait(&turn);
    pthread_mutex_lock(&cache_lock);
    pthread_mutex_unlock(&cache_lock);
}

SITE void *reader(void *unused) {
    pthread_setname_np(pthread_self(), "<img src=x>\033[2J");
    for (int round = 0; round < rounds; round++) {
        markup(200);
        escapes(40);
        lookup();
        pthread_barrier_wait(&turn);
    }
    return unused;
}

SITE void fill_cache(void) {
    for (int i = 0; i < CACHED; i++) {
        cache[i] = keep(malloc(64));
    }
}

SITE void drop_cache(void) {
    for (int i = 0; i < CACHED; i++) {
        free(cache[i]);
    }
}

/* A large request, which pays for the small chunks that drop_cache() left in the fastbins. */
SITE void rebuild(void) { free(keep(malloc(4000))); }

SITE void contend(int rounds_per_refill) {
    Threads threads = {0};
    pthread_barrier_init(&turn, NULL, 2);
    spawn(&threads, 1, reader);
    for (int round = 0; round < rounds; round++) {
        evict();
        pthread_barrier_wait(&turn);
        if (round % rounds_per_refill == 0) {
            fill_cache();
            drop_cache();
            rebuild();
        }
    }
    join(&threads);
}

SITE void phases(void) {
    ready();
    early(1000);
    contend(rounds);
    sleep_ns(3 * SECOND);
    late(3000);
}

SITE void steady(void) {
    ready();
    rounds = INT32_MAX;
    contend(5);
}

int main(int argc, char **argv) {
    SCENARIO(phases);
    SCENARIO(steady);
    return 2;
}
