package main

import (
	"runtime"

	"example.org/some-one/tally.v2"
)

func descend(depth int, result *int) {
	if depth == 0 {
		runtime.Gosched()
		*result = 9
		return
	}
	descend(depth-1, result)
}

func holder() int {
	local := 4
	descend(3000, &local)
	return local
}

func main() {
	done := make(chan int)
	go func() { done <- holder() }()
	tally.Total = <-done
}
