/* Programs that a tracer kills if it rewrites return addresses or makes calls in their name. */
#include "fixture.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>

enum { ROUNDS = 200 };

static ucontext_t fiber, host;

SITE void fiber_step(void) {
    uint64_t *block = malloc(sizeof *block);
    *block = progress;
    swapcontext(&fiber, &host);
    progress = *block + 1;
    free(block);
}

SITE void fiber_root(void) {
    while (progress != UINT64_MAX) {
        fiber_step();
    }
}

SITE void *resume_fiber(void *unused) {
    swapcontext(&host, &fiber);
    return unused;
}

/* Each step of the fiber runs on a new thread. */
SITE void fibers(void) {
    static char stack[1 << 16];
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    makecontext(&fiber, fiber_root, 0);
    ready();
    for (int round = 0; round < ROUNDS; round++) {
        Threads threads = {0};
        spawn(&threads, 1, resume_fiber);
        join(&threads);
    }
    CHECK(progress == ROUNDS - 1);
    report("rounds", ROUNDS);
}

#define ALLOW(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

SITE void in_sandbox(void) { free(keep(malloc(64))); }

/* Any system call but these few kills the process. */
SITE void sandboxed(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        ALLOW(SYS_read),
        ALLOW(SYS_write),
        ALLOW(SYS_getpid),
        ALLOW(SYS_exit_group),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    in_sandbox();
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    ready();
    for (int round = 0; round < ROUNDS; round++) {
        in_sandbox();
    }
    report("rounds", ROUNDS);
}

int main(int argc, char **argv) {
    SCENARIO(fibers)
    SCENARIO(sandboxed)
    return 2;
}
