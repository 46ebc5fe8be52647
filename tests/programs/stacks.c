/* Stacks that are hard to unwind or to name. */
#include "fixture.h"
#include <signal.h>
#include <sys/mman.h>

SITE void leaf(void) { free(keep(malloc(16))); }
SITE void left_twin(void) { leaf(); }
SITE void right_twin(void) { leaf(); }

/* Two callers with equal frames reach one leaf in turn, from the same stack pointer. */
SITE void twins(void) {
    ready();
    for (int round = 0; round < 1000; round++) {
        left_twin();
        right_twin();
        right_twin();
    }
}

SITE void descend(int depth) { depth > 1 ? descend(depth - 1) : leaf(); }

/* The second argument is the depth. */
SITE void recursion(void) {
    ready();
    for (int round = 0; round < 100; round++) {
        descend(atoi(argument));
    }
}

HELPER void inlined_helper(void) { free(keep(malloc(16))); }
SITE void outer_function(void) { inlined_helper(); }

SITE void inlined(void) {
    ready();
    outer_function();
}

/* Its frame's size is known only at run time, so it is unwound by its frame pointer. */
SITE void variable_frame(int size) {
    keep(__builtin_alloca(size));
    leaf();
}

SITE void on_signal(int number) { variable_frame(number); }
SITE void interrupted(int number) { raise(number); }

/* One handler runs on the thread's own stack, and one on another. */
SITE void signals(void) {
    static char other_stack[1 << 16];
    CHECK(sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL) == 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, NULL);
    ready();
    for (int round = 0; round < 50; round++) {
        interrupted(SIGUSR1);
        interrupted(SIGUSR2);
    }
}

/* labs is so short that a good part of the time goes to its PLT stub. */
SITE void through_plt(void) {
    ready();
    for (uint64_t end = deadline(); now_ns() < end;) {
        for (long i = 0; i < 1000000; i++) {
            keep((void *)labs(i));
        }
    }
}

SITE void in_vdso(void) {
    ready();
    spin_ns(deadline() - now_ns());
}

/* Calls `leaf` from x86-64 code that it made itself. */
SITE void jit(void) {
    /* push %rbp; mov %rsp,%rbp; call *%rdi; pop %rbp; ret */
    static const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3};
    int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
    void *page = mmap(NULL, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, code, sizeof code);
    report("code_at", (uintptr_t)page);
    ready();
    for (int round = 0; round < 100; round++) {
        ((void (*)(void (*)(void)))page)(leaf);
    }
}

/* The digits of `path` choose among four functions at each level, so each has its own stack. */
static void branch(unsigned path, int levels);
SITE void north(unsigned path, int levels) { branch(path, levels); }
SITE void east(unsigned path, int levels) { branch(path, levels); }
SITE void south(unsigned path, int levels) { branch(path, levels); }
SITE void west(unsigned path, int levels) { branch(path, levels); }

SITE void branch(unsigned path, int levels) {
    static void (*const turns[])(unsigned, int) = {north, east, south, west};
    levels == 0 ? (void)keep(malloc(16)) : turns[path % 4](path / 4, levels - 1);
}

/* Allocates once from each of many stacks. The second argument is COUNT or COUNT+FIRST. */
SITE void many(void) {
    unsigned count, first = 0;
    CHECK(sscanf(argument, "%u+%u", &count, &first) >= 1);
    ready();
    for (unsigned path = first; path < first + count; path++) {
        branch(path, 10);
    }
}

int main(int argc, char **argv) {
    SCENARIO(twins)
    SCENARIO(recursion)
    SCENARIO(inlined)
    SCENARIO(signals)
    SCENARIO(through_plt)
    SCENARIO(in_vdso)
    SCENARIO(jit)
    SCENARIO(many)
    return 2;
}
