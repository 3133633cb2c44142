/* A row runs over the size of the next chunk, and free() finds it. */
#include "bug.h"

APART void fill(long *row, int last) {
    for (int i = 0; i <= last; i++) row[i] = -1 - i; /* @culprit */
}

APART void release(void *block) { free(block); }

int main(void) {
    long *rows[3];
    for (int i = 0; i < 3; i++) rows[i] = malloc(201 * sizeof(long));
    fill(rows[0], 201);
    release(rows[1]);
    release(rows[0]);
}
