package main

import "sync"

type settings struct{ retries, depth int }

var counter int
var config settings

//go:noinline
func bump(done *sync.WaitGroup) {
	counter += 5
	config.depth = 3
	done.Done()
}

func main() {
	var done sync.WaitGroup
	for i := 0; i < 3; i++ {
		done.Add(1)
		go bump(&done)
		done.Wait()
	}
}
