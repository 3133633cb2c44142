// A map, a pointer to an array, a generic function, and a local that escapes.
package main

var ages = map[int]int{}
var row = &[4]int{}
var kept *int

//go:noinline
func Larger[T int | float64](a, b T) T {
	if a > b {
		return a
	}
	return b
}

//go:noinline
func tally() {
	sum := 0
	kept = &sum
	for i := 1; i < 3; i++ {
		sum += Larger(i, 0)
	}
}

func main() {
	ages[3] = 1
	row[2] = 6
	tally()
}
