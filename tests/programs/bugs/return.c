/* An index skips the stack protector and lands on the return address. */
#include "bug.h"

APART void store(long *cells, long index, long value) {
    cells[index] = value; /* @culprit */
}

APART long distance(long *cells, void *frame) { return (long *)frame + 1 - cells; }

APART long tally(int is_bad) {
    long cells[4] = {0};
    store(cells, is_bad ? distance(cells, __builtin_frame_address(0)) : 1, 0x1234);
    return cells[1];
}

int main(void) { return tally(0) + tally(1); }
