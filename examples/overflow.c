/* Nothing here assigns to `limit`, yet it changes. Who writes it?
 *
 *     cc -g -O2 -fno-toplevel-reorder -o overflow examples/overflow.c
 *     tripline watch limit -- ./overflow
 */
#include <stdio.h>

int names[8] = {-1};
int limit = 100;

static inline void remember(int index) {
    names[index] = 1000 + index;
}

__attribute__((noinline)) void load_config(int count) {
    for (volatile int i = 0; i <= count; i++)
        remember(i);
}

int main(void) {
    load_config(8);
    printf("limit is %d\n", limit);
    return 0;
}
