#include "common.h"

/* Compilers lay variables out in either order, so each side of the array has a victim. */
int below = 100;
int names[8] = {1};
int above = 100;

static inline __attribute__((always_inline)) void remember(long index) {
    names[index] = 1000 + index * index; /* @store */
}

NOINLINE void load_config(long last) {
    for (volatile long i = 0; i <= last; i++)
        remember(i); /* @call */
}

int main(void) {
    load_config(8); /* @main */
    say((uintptr_t)&above == (uintptr_t)names + sizeof names ? "above" : "below");
}
