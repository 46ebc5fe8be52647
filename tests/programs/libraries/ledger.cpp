// Six threads queue for a mutex of Abseil (with -DABSL) or of oneTBB, whose owner dawdles.
// The second argument is the number of seconds.
#include "../fixture.h"

#ifdef ABSL
#include <absl/synchronization/mutex.h>
absl::Mutex ledger_lock;
HELPER void take() { ledger_lock.Lock(); }
HELPER void release() { ledger_lock.Unlock(); }
#else
#include <oneapi/tbb/mutex.h>
tbb::mutex ledger_lock;
HELPER void take() { ledger_lock.lock(); }
HELPER void release() { ledger_lock.unlock(); }
#endif

static uint64_t end_ns, wait_ns;

// The owner sleeps. If it spun, oneTBB's waiters would mostly yield their CPU and seldom sleep.
SITE void post_entry() {
    TIMED(wait_ns, take());
    sleep_ns(2 * MS);
    release();
}

SITE void *clerk(void *unused) {
    while (now_ns() < end_ns) {
        post_entry();
        spin_ns(100 * US);
    }
    return unused;
}

SITE void post() {
    ready();
    end_ns = deadline();
    Threads threads = {};
    spawn(&threads, 6, clerk);
    join(&threads);
    report("wait_ns", wait_ns);
}

int main(int argc, char **argv) {
    SCENARIO(post)
    return 2;
}
