/* An arena's block is too short for its string, which runs over the header of the next. */
#include "bug.h"

struct header { struct header *previous; size_t size; };
static struct header *newest;
static char *arena;

APART void *arena_alloc(size_t size) {
    struct header *header = (struct header *)(newest ? (char *)(newest + 1) + newest->size : arena);
    *header = (struct header){newest, (size + 7) & ~7ul};
    return (newest = header) + 1;
}

APART size_t arena_used(void) {
    size_t used = 0;
    for (struct header *header = newest; header; header = header->previous) used += header->size;
    return used;
}

APART void format_key(char *key, int user) {
    sprintf(key, "user:%d:profile", user); /* @culprit */
}

int main(void) {
    arena = malloc(1 << 16);
    char *keys[10];
    for (int i = 0; i < 10; i++) keys[i] = arena_alloc(16);
    for (int i = 0; i < 10; i++) format_key(keys[i], i == 6 ? 12345678 : i);
    return arena_used();
}
