package main

import "sync"

type settings struct{ retries, depth int }

var counter int
var config settings
var marks []int32

//go:noinline
func (s *settings) retry() { s.retries++ }

//go:noinline
func bump(done *sync.WaitGroup) {
	counter += 5
	config.depth = 3
	done.Done()
}

//go:noinline
func spin() {}

func main() {
	marks = make([]int32, 4)
	marks[2] = 6
	config.retry()
	for i := 0; i < 3000; i++ {
		spin()
	}
	var done sync.WaitGroup
	for i := 0; i < 3; i++ {
		done.Add(1)
		go bump(&done)
		done.Wait()
	}
}
