/* Computes for about a second, in the function that then dies of one bad write or, with -DSTALE, of a free. */
#include "bugs/bug.h"

struct { char label[8]; uint32_t *table; } job;

APART void relabel(const char *label) {
    strcpy(job.label, label); /* @culprit */
}

APART uint32_t mix(uint32_t state) {
    uint32_t *cell = &job.table[state & 4095];
    return *cell = (*cell ^ state) * 2654435761u + (state >> 7);
}

int main(int argc, char **argv) {
    uint32_t state = 1;
    job.table = calloc(4096, sizeof *job.table);
    for (long i = 0, rounds = argc > 1 ? atol(argv[1]) : 250000000; i < rounds; i++) state = mix(state) + i;
#ifdef STALE
    uint32_t **volatile saved = malloc(16);
    saved[1] = job.table;
    free(saved);
    job.table = saved[1];
#else
    relabel("finished early");
#endif
    return mix(state);
}
