/* A 32-bit x86 program. It needs no library, so that no second C library has to be installed. */
enum { EXIT = 1, READ = 3, WRITE = 4 };

static void call(int number, int first, const void *second, int third) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(third) : "memory");
}

void _start(void) {
    char line;
    call(WRITE, 1, "ready\n", 6);
    call(READ, 0, &line, 1);
    call(EXIT, 0, 0, 0);
}
