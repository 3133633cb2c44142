/* A name's terminator clears a length, and a division by it fails much later. */
#include "bug.h"

struct series { char unit[4]; unsigned char count; int samples[10]; };

APART void set_unit(struct series *series, const char *unit) {
    size_t len = strlen(unit);
    for (size_t i = 0; i < len; i++) series->unit[i] = unit[i];
    series->unit[len] = 0; /* @culprit */
}

APART int mean(const struct series *series) {
    int sum = 0;
    for (int i = 0; i < 10; i++) sum += series->samples[i];
    return sum / series->count;
}

int main(void) {
    struct series *series = calloc(1, sizeof *series);
    while (series->count < 5) series->samples[series->count++] = 3;
    set_unit(series, "ms");
    printf("%d\n", mean(series));
    set_unit(series, "usec");
    return mean(series);
}
