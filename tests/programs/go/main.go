// Gopher keeps goroutines busy on stacks that grow and move. It speaks the protocol of
// fixture.h. With the argument "idle" it mostly sleeps instead, until it is killed.
package main

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"
)

const workers, rounds = 4, 100

//go:noinline
func burn(steps int) (sum uint64) {
	for i := 0; i < steps; i++ {
		sum = sum*31 + uint64(i)
	}
	return sum
}

//go:noinline
func deepen(depth int) uint64 {
	var ballast [128]uint64
	if depth == 0 {
		return callC() + burn(3_000_000)
	}
	ballast[depth] = deepen(depth - 1)
	return ballast[depth]
}

func work(group *sync.WaitGroup) {
	defer group.Done()
	for round := 0; round < rounds; round++ {
		// Each new goroutine starts on a small stack, and outgrows it.
		result := make(chan uint64)
		go func() { result <- deepen(20) }()
		if <-result != expected {
			panic("wrong result")
		}
	}
}

var expected = deepen(20)

func main() {
	fmt.Println("ready")
	for len(os.Args) > 1 && os.Args[1] == "idle" {
		burn(100_000)
		time.Sleep(100 * time.Millisecond)
	}
	_, _ = os.Stdin.Read(make([]byte, 1))

	var group sync.WaitGroup
	group.Add(workers)
	for i := 0; i < workers; i++ {
		go work(&group)
	}
	group.Wait()

	fmt.Printf("rounds %d\ndone\n", workers*rounds)
	_, _ = io.Copy(io.Discard, os.Stdin)
}
