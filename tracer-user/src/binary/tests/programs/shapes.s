# Functions whose shape decides where a probe may go.
    .macro begin name
    .globl \name
    .type \name, @function
\name:
    .cfi_startproc
    .endm
    .macro end name
    .cfi_endproc
    .size \name, . - \name
    .endm

    .text
begin mallctl # marks the file as a jemalloc
    ret
end mallctl

begin malloc # the first emulated instruction comes too late: the size is gone
    add $15, %rdi
    push %rbx
    pop %rbx
    ret
end malloc

begin calloc # the first emulated instruction is in a loop
    mov %rdi, %rax
1:  dec %rax
    jnz 1b
    jmp *%rdx
end calloc

begin free # jumps into the middle of an instruction
    jz 1f + 1
1:  mov $0xc3c3c3c3, %eax
    ret
end free

begin realloc # has data after its code, and leaves through a function without a symbol
    endbr64
    test %rdi, %rdi
    jz .Lhelper
    ret
    .byte 0xc3, 0xc3
end realloc

.Lhelper:
    .cfi_startproc
    xor %eax, %eax
    ret
    .cfi_endproc

begin valloc # only forwards
    jmp malloc@PLT
end valloc

begin split
    push %rbx
    .cfi_def_cfa_offset 16
    jz split.cold
    pop %rbx
    .cfi_def_cfa_offset 8
    jmp mallctl@PLT
end split

    .type split.cold, @function
split.cold:
    .cfi_startproc
    .cfi_def_cfa_offset 16
    pop %rbx
    .cfi_def_cfa_offset 8
    ret
end split.cold

begin spins # its first instruction runs many times in one call
1:  dec %rdi
    jnz 1b
    ret
end spins

    .section .note.GNU-stack, "", @progbits
