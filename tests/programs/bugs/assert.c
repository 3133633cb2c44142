/* An index past one array changes a count, and an assert notices. */
#include "bug.h"

struct ring { int slots[8]; int used; } ring;

APART void put(int index, int value) {
    ring.slots[index] = value; /* @culprit */
}

APART void take(void) { ring.used++; }
APART void check(void) { assert(ring.used <= 8); }

int main(void) {
    for (int i = 0; i <= 8; i++) {
        if (i < 3) take();
        put(i, 700 + i);
        check();
    }
}
