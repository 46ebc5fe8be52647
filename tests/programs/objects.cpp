// Allocations, exceptions and locks, the C++ way.
#include "fixture.h"
#include <mutex>
#include <new>
#include <shared_mutex>
#include <stdexcept>
#include <thread>
#include <vector>

constexpr int THREADS = 8, ROUNDS = 250;

namespace shop {
struct Item {
    char bytes[72];
};
struct alignas(64) Line {
    char bytes[128];
};

struct Cart {
    SITE void by_new(int, const char *) { delete static_cast<Item *>(keep(new Item)); }
    SITE void by_array() { delete[] static_cast<char *>(keep(new char[333])); }
    SITE void by_aligned() { delete static_cast<Line *>(keep(new Line)); }
    SITE void by_nothrow() { delete static_cast<Item *>(keep(new (std::nothrow) Item)); }
    SITE void by_vector() { keep(std::vector<int>(25).data()); }
};
} // namespace shop

SITE void worker() {
    for (int round = 0; round < ROUNDS; round++) {
        shop::Cart::by_new(round, "");
        shop::Cart::by_array();
        shop::Cart::by_aligned();
        shop::Cart::by_nothrow();
        shop::Cart::by_vector();
    }
}

static void in_threads(void (*body)()) {
    std::vector<std::thread> threads;
    for (int i = 0; i < THREADS; i++) {
        threads.emplace_back(body);
    }
    for (auto &thread : threads) {
        thread.join();
    }
}

SITE void counts() {
    ready();
    in_threads(worker);
    report("rounds", THREADS * ROUNDS);
}

SITE void ask_too_much() { keep(operator new(size_t{1} << 60)); }

SITE void throw_past_destructors(int depth) {
    std::vector<int> freed_while_unwinding(10);
    keep(freed_while_unwinding.data());
    if (depth == 0) {
        throw std::runtime_error("on purpose");
    }
    if (depth > 0) {
        throw_past_destructors(depth - 1);
    }
}

SITE void exceptions() {
    ready();
    uint64_t caught = 0;
    for (int round = 0; round < ROUNDS; round++) {
        try {
            ask_too_much();
        } catch (const std::bad_alloc &) {
            caught++;
        }
        try {
            throw_past_destructors(3);
        } catch (const std::runtime_error &) {
            caught++;
        }
    }
    report("thrown", 2 * ROUNDS);
    report("caught", caught);
}

namespace shop {
std::mutex till;
std::shared_mutex catalogue;
} // namespace shop

template <typename Lock> HELPER void hold(Lock &lock) {
    std::unique_lock guard(lock);
    sleep_ns(10 * MS);
}

SITE void pay() { hold(shop::till); }
SITE void reprice() { hold(shop::catalogue); }

SITE void locks() {
    ready();
    in_threads(pay);
    in_threads(reprice);
}

int main(int argc, char **argv) {
    SCENARIO(counts)
    SCENARIO(exceptions)
    SCENARIO(locks)
    return 2;
}
