/* The score is somewhere on the heap, and this program is built without debug information. */
#include <stdio.h>
#include <stdlib.h>

static void penalize(int *player) { player[5] -= 1000; }

int main(void) {
    int *player = calloc(64, sizeof *player);
    player[5] = 73519;
    puts("the score is 73519");
    penalize(player);
    return 0;
}
