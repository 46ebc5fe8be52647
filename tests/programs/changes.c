/* Processes that change while they are traced. */
#include "fixture.h"
#include <dlfcn.h>
#include <sys/wait.h>

HELPER void allocate(int times) {
    while (times-- > 0) {
        free(keep(malloc(32)));
    }
}

/* The tracer marks stacks incomplete until it has read the unwind tables of new code. */
HELPER void let_tracer_catch_up(void) { sleep_ns(500 * MS); }

SITE void in_parent(void) { allocate(100); }
SITE void in_old_child(void) { allocate(200); }
SITE void in_new_child(void) { allocate(300); }
SITE void in_new_image(void) { allocate(400); }

HELPER void reap(const char *name, pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    report(name, child);
}

SITE void after_exec(void) {
    let_tracer_catch_up();
    in_new_image();
    _exit(0);
}

/* One child predates the attach, one comes later, and one runs the second argument. */
SITE void family(void) {
    int gate[2];
    CHECK(pipe(gate) == 0);
    pid_t old_child = fork();
    if (old_child == 0) {
        CHECK(read(gate[0], &(char){0}, 1) == 1);
        in_old_child();
        _exit(0);
    }
    ready();
    in_parent();
    CHECK(write(gate[1], "", 1) == 1);
    pid_t new_child = fork();
    if (new_child == 0) {
        in_new_child();
        _exit(0);
    }
    pid_t exec_child = fork();
    if (exec_child == 0) {
        execl(argument, argument, "after_exec", NULL);
        _exit(1);
    }
    reap("old_child", old_child);
    reap("new_child", new_child);
    reap("exec_child", exec_child);
}

typedef void (*Entry)(void);

HELPER Entry load(const char *name, void **library) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", argument, name);
    CHECK((*library = dlopen(path, RTLD_NOW)) != NULL);
    return (Entry)dlsym(*library, "plugin_entry");
}

SITE void call_plugin(Entry entry, int times) {
    while (times-- > 0) {
        entry();
    }
}

HELPER void use_and_unload(const char *name, int times) {
    void *library;
    Entry entry = load(name, &library);
    report(name, (uintptr_t)entry);
    let_tracer_catch_up();
    call_plugin(entry, times);
    CHECK(dlclose(library) == 0);
}

/* Here and below, the second argument is the directory of the libraries. */
SITE void swap_plugins(void) {
    ready();
    use_and_unload("libfirst.so", 100);
    use_and_unload("libother.so", 200);
}

SITE void loaded_plugin(void) {
    void *library;
    Entry entry = load("libfirst.so", &library);
    ready();
    call_plugin(entry, 100);
    in_parent();
}

__attribute__((constructor)) SITE void before_main(void) { allocate(7); }

/* Exits at once, with the status in the second argument. */
SITE void brief(void) {
    in_parent();
    report("uid", getuid());
    report("gid", getgid());
    _exit(atoi(argument));
}

int main(int argc, char **argv) {
    SCENARIO(family)
    SCENARIO(after_exec)
    SCENARIO(swap_plugins)
    SCENARIO(loaded_plugin)
    SCENARIO(brief)
    return 2;
}
