//go:build cgo

package main

// #include <stdlib.h>
//
// __attribute__((noinline)) int allocate_in_c(void) {
//     void *volatile block = malloc(100);
//     free(block);
//     return 1;
// }
import "C"

func callC() uint64 { return uint64(C.allocate_in_c()) }
