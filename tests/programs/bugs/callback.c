/* A table of scores runs over a function pointer, which is then called. */
#include "bug.h"

struct game { long scores[4]; void (*on_end)(struct game *); };

APART void announce(struct game *game) { printf("%ld\n", game->scores[0]); }

APART void record(struct game *game, int player, long score) {
    game->scores[player] = score; /* @culprit */
}

APART int end(struct game *game) {
    game->on_end(game);
    return 0;
}

int main(void) {
    struct game *game = calloc(1, sizeof *game);
    game->on_end = announce;
    for (int player = 1; player <= 4; player++) record(game, player, 1000 + player);
    return end(game);
}
