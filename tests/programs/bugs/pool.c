/* A pool keeps its free list in the cells, and a cell is written after it was given back. */
#include "bug.h"

union cell { union cell *next; long words[4]; };
static union cell cells[64], *free_cells;

APART void pool_put(void *block) {
    union cell *cell = block;
    cell->next = free_cells;
    free_cells = cell;
}

APART void *pool_get(void) {
    union cell *cell = free_cells;
    free_cells = cell->next;
    return cell;
}

struct order { long quantity, price; };

APART void amend(struct order *order, long quantity) {
    order->quantity = quantity; /* @culprit */
}

int main(int argc, char **argv) {
    for (int i = 0; i < 64; i++) pool_put(&cells[i]);
    struct order *orders[8];
    for (int i = 0; i < 8; i++) *(orders[i] = pool_get()) = (struct order){i, 10};
    for (int i = 0; i < 4; i++) pool_put(orders[i]);
    amend(orders[2], 250);
    for (int i = 0; i < 4; i++) *(orders[i] = pool_get()) = (struct order){i, 20};
}
