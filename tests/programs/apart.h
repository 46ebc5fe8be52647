/* A process that is no descendant of the program, so that the tracer has to find it. */
#pragma once
#include "fixture.h"
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* Runs `body` in a process of that name, and reports its pid under the name. The process ends
 * when the program does. */
HELPER void apart(const char *name, void (*body)(void)) {
    struct pollfd program = {(int)syscall(SYS_pidfd_open, getpid(), 0), POLLIN, 0};
    CHECK(program.fd >= 0);
    pid_t middle = fork();
    if (middle > 0) {
        CHECK(waitpid(middle, NULL, 0) == middle);
        close(program.fd);
        return;
    }
    pid_t pid = fork();
    if (pid > 0) {
        report(name, pid);
        _exit(0);
    }
    prctl(PR_SET_NAME, name);
    close(0);
    close(1);
    body();
    poll(&program, 1, -1);
    _exit(0);
}

/* Starts a thread whose argument is a number. */
HELPER void detach(void *(*body)(void *), intptr_t number) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, (void *)number) == 0);
}
