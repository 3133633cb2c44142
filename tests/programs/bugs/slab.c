/* A slab's size class is rounded down, so a record runs over the link of the next free cell. */
#include "bug.h"

static char *free_list[8];

APART void *slab_get(size_t size) {
    size_t class = size / 16;
    if (!free_list[class]) {
        char *slab = calloc(32, class * 16);
        for (int i = 0; i < 31; i++) *(char **)(slab + i * class * 16) = slab + (i + 1) * class * 16;
        free_list[class] = slab;
    }
    char *cell = free_list[class];
    free_list[class] = *(char **)cell;
    return cell;
}

struct sample { long time, source, low, high, count; };

APART void finish(struct sample *sample, long count) {
    sample->count = count; /* @culprit */
}

int main(void) {
    for (long i = 1; i < 5; i++) {
        struct sample *sample = slab_get(sizeof *sample);
        sample->time = sample->source = i;
        finish(sample, 1000 * i);
    }
}
