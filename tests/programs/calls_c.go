package main

// int touched;
// __attribute__((noinline)) void touch(void) { touched = 3; }
import "C"

//go:noinline
func viaC() { C.touch() }

func main() { viaC() }
