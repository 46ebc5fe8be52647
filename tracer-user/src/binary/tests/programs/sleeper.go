// Sleeps in a system call, two calls below main.
package main

import "syscall"

//go:noinline
func sleep(seconds int64) {
	_, _ = syscall.Write(1, []byte{1})
	for {
		_ = syscall.Nanosleep(&syscall.Timespec{Sec: seconds}, nil)
	}
}

//go:noinline
func outer(seconds int64) int64 {
	sleep(seconds)
	return seconds + 1
}

func main() {
	println(outer(1000))
}
