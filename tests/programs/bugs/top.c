/* The last block runs over the size of the top chunk. */
#include "bug.h"

APART void pad(char *line, size_t width) {
    memset(line, '-', width); /* @culprit */
}

APART char *new_line(size_t len) { return malloc(len); }

int main(void) {
    pad(new_line(80), 80);
    pad(new_line(40), 64);
    return new_line(500) == NULL;
}
