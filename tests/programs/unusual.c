/* The same 2,000 allocations, in processes of unusual shapes. */
#include "fixture.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#ifdef OWN_MALLOC
/* An allocator that nobody knows. OWN_MALLOC is its visibility. */
__attribute__((noipa, visibility(OWN_MALLOC))) void *malloc(size_t size) {
    static _Alignas(16) char arena[1 << 24];
    static size_t used;
    spin_ns(200 * US);
    return arena + __atomic_fetch_add(&used, (size + 15) / 16 * 16, __ATOMIC_RELAXED);
}

__attribute__((noipa, visibility(OWN_MALLOC))) void free(void *block) { keep(block); }
#endif

SITE void copy_field(void) { free(keep(malloc(40))); }

SITE void read_rows(void) {
    for (int row = 0; row < 2000; row++) {
        copy_field();
    }
}

SITE void plain(void) {
    ready();
    read_rows();
}

/* It loads the library in the second argument, and never calls it. */
SITE void with_library(void) {
#ifndef STATIC
    CHECK(dlopen(argument, RTLD_NOW));
#endif
    plain();
}

SITE void new_image(void) {
    sleep_ns(500 * MS);
    read_rows();
}

SITE void *restart(void *unused) {
    execl("/proc/self/exe", "unusual", "new_image", NULL);
    return unused;
}

SITE void exec_by_a_thread(void) {
    Threads threads = {0};
    ready();
    spawn(&threads, 1, restart);
    join(&threads);
    CHECK(0);
}

/* Copies the code of the program, or of the library whose path holds this text, to anonymous pages. */
static int move_code(struct dl_phdr_info *file, size_t size, void *name) {
    int is_wanted = *(char *)name ? strstr(file->dlpi_name, name) != NULL : !*file->dlpi_name;
    for (int i = 0; is_wanted && i < file->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &file->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X) {
            void *code = (void *)(file->dlpi_addr + segment->p_vaddr);
            size = (segment->p_memsz + 4095) / 4096 * 4096;
            void *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            CHECK(mprotect(memcpy(copy, code, size), size, PROT_READ | PROT_EXEC) == 0);
            CHECK(mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, code) == code);
        }
    }
    return is_wanted;
}

SITE void moved(void) {
    CHECK(dl_iterate_phdr(move_code, (void *)argument));
    plain();
}

SITE void renamed(void) {
    ready();
    const char *jobs[] = {"import", "export", "import"};
    for (int job = 0; job < 3; job++) {
        prctl(PR_SET_NAME, jobs[job]);
        read_rows();
        sleep_ns(50 * MS);
    }
    prctl(PR_SET_NAME, "idle");
}

/* Children with thousands of pieces of code each, every one in other places. */
SITE void fragmented(void) {
    enum { CHILDREN = 40, PIECES = 1000 };
    ready();
    for (int child = 0; child < CHILDREN; child++, sleep_ns(50 * MS)) {
        char *room = mmap(NULL, PIECES * 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (fork() == 0) {
            for (int piece = 0; piece < PIECES; piece++) {
                CHECK(mprotect(room + piece * 8192, 4096, PROT_READ | PROT_EXEC) == 0);
            }
            sleep_ns((CHILDREN - child) * 50 * MS + 500 * MS);
            copy_field();
            _exit(0);
        }
    }
    while (wait(NULL) > 0) {
    }
    report("children", CHILDREN);
}

int main(int argc, char **argv) {
    SCENARIO(plain)
    SCENARIO(with_library)
    SCENARIO(new_image)
    SCENARIO(exec_by_a_thread)
    SCENARIO(moved)
    SCENARIO(renamed)
    SCENARIO(fragmented)
    return 2;
}
