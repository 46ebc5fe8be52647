// Each of a pool's four threads waits for a task that it queued on the same pool.
#include "fixture.h"
#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

constexpr int THREADS = 4;
static std::mutex guard;
// Never destroyed, since the threads never end.
static auto &filled = *new std::condition_variable;
static auto &tasks = *new std::deque<std::packaged_task<void()>>;
static pthread_barrier_t all_taken;

SITE std::future<void> submit(void (*work)()) {
    std::lock_guard<std::mutex> hold(guard);
    tasks.emplace_back(work);
    filled.notify_one();
    return tasks.back().get_future();
}

SITE void run_tasks() {
    for (;;) {
        std::unique_lock<std::mutex> hold(guard);
        filled.wait(hold, [] { return !tasks.empty(); });
        auto task = std::move(tasks.front());
        tasks.pop_front();
        hold.unlock();
        task();
    }
}

SITE void scan_shard() { spin_ns(MS); }

SITE void search_index() {
    pthread_barrier_wait(&all_taken);
    submit(scan_shard).get();
}

SITE void search() {
    pthread_barrier_init(&all_taken, nullptr, THREADS);
    for (int i = 0; i < THREADS; i++) {
        std::thread(run_tasks).detach();
        submit(search_index);
    }
    sleep_ns(300 * MS);
    ready();
    sleep_ns(deadline() - now_ns());
    std::lock_guard<std::mutex> hold(guard);
    report("stuck", tasks.size());
}

int main(int argc, char **argv) {
    SCENARIO(search)
    return 2;
}
