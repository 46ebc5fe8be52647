# One function whose DWARF has DEPTH inlined calls, each inside the last.
    .file 1 "nested.c"
    .text
    .globl nested
    .type nested, @function
nested:
.Lcode:
    .loc 1 7
    ret
    .size nested, 1

    .section .debug_abbrev
    .byte 1, 0x11, 1, 0x10, 0x17, 0x11, 1, 0x12, 0x0b, 0, 0 # unit: lines, start, size
    .byte 2, 0x2e, 1, 0x11, 1, 0x12, 0x0b, 0, 0 # function: start, size
    .byte 3, 0x1d, 1, 0, 0 # inlined call
    .byte 0

    .section .debug_info
    .long 2f - 1f
1:  .short 4 # version
    .long 0 # abbreviations
    .byte 8 # address size
    .byte 1
    .long 0
    .quad .Lcode
    .byte 1
    .byte 2
    .quad .Lcode
    .byte 1
    .fill DEPTH, 1, 3
    .fill DEPTH + 2, 1, 0
2:

    .section .debug_line
    .section .note.GNU-stack, "", @progbits
