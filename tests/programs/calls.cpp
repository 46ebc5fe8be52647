// Calls of known length, which end in every way that a call can.
#include "fixture.h"
#include <csignal>
#include <setjmp.h>
#include <ucontext.h>

// Compiled with tail calls. This keeps a call that comes last from being one.
#define STAY() __asm__ volatile("")

static uint64_t outer_ns, inner_ns, jumper_ns, napper_ns, thrower_ns, escaper_ns, recurse_ns;
static jmp_buf escape;
static ucontext_t home, fiber;

SITE void step_inner(void) {
    free(keep(malloc(4321)));
    sleep_ns(60 * MS);
    STAY();
}

SITE void step_outer(void) {
    sleep_ns(40 * MS);
    TIMED(inner_ns, step_inner());
}

SITE void step_recurse(int depth) {
    if (depth > 1) {
        step_recurse(depth - 1);
    } else {
        sleep_ns(50 * MS);
    }
    STAY();
}

SITE void step_target(void) {
    sleep_ns(50 * MS);
    STAY();
}

SITE void step_jumper(void) {
    sleep_ns(30 * MS);
    step_target();
}

// Its tail call goes to a function that is not traced.
SITE int step_napper(void) { return usleep(80000); }

SITE void step_thrower(void) {
    sleep_ns(70 * MS);
    throw 1;
}

SITE void step_catcher(void) {
    TIMED(thrower_ns, try { step_thrower(); } catch (int){});
    sleep_ns(20 * MS);
    STAY();
}

SITE void step_escaper(void) {
    sleep_ns(60 * MS);
    longjmp(escape, 1);
}

SITE void escape_once(void) {
    if (setjmp(escape) == 0) {
        step_escaper();
    }
}

SITE void step_fiber(void) {
    swapcontext(&fiber, &home);
    STAY();
}

SITE void step_between(void) { sleep_ns(MS); }

SITE void switch_stacks(void) {
    static char stack[1 << 16];
    getcontext(&fiber);
    fiber.uc_stack = {stack, 0, sizeof stack};
    fiber.uc_link = &home;
    makecontext(&fiber, step_fiber, 0);
    swapcontext(&home, &fiber);
    step_between();
    swapcontext(&home, &fiber);
}

SITE void endings(void) {
    ready();
    TIMED(outer_ns, step_outer());
    TIMED(recurse_ns, step_recurse(3));
    TIMED(jumper_ns, step_jumper());
    TIMED(napper_ns, step_napper());
    step_catcher();
    TIMED(escaper_ns, escape_once());
    switch_stacks();
    report("step_outer", outer_ns);
    report("step_inner", inner_ns);
    report("step_recurse", recurse_ns);
    report("step_jumper", jumper_ns);
    report("step_napper", napper_ns);
    report("step_thrower", thrower_ns);
    report("step_escaper", escaper_ns);
}

SITE void step_waiting(void) {
    ready();
    STAY();
}

SITE void open_at_start(void) {
    step_waiting();
    STAY();
}

// Two calls from one place, each of which lasts until the next line on stdin.
SITE void turns(void) {
    ready();
    for (volatile int turn = 0; turn < 2; turn = turn + 1) {
        step_waiting();
    }
}

SITE void deep(void) {
    ready();
    step_recurse(400);
}

SITE void step_hot(void) { progress = progress + 1; }

SITE void hot(void) {
    ready();
    while (cpu_ns() < SECOND) {
        step_hot();
    }
    step_target();
    STAY();
}

SITE void step_handler(int) { free(keep(malloc(77))); }

SITE void step_signalled(void) {
    raise(SIGUSR1);
    STAY();
}

SITE void signalled(void) {
    signal(SIGUSR1, step_handler);
    ready();
    step_signalled();
    STAY();
}

int main(int argc, char **argv) {
    SCENARIO(endings);
    SCENARIO(open_at_start);
    SCENARIO(turns);
    SCENARIO(deep);
    SCENARIO(hot);
    SCENARIO(signalled);
    return 2;
}
