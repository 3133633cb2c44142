/* This program keeps 1,000 records in one 64 KiB arena. A stray write corrupts one byte of one record. */
#include <stdio.h>
#include <string.h>

char arena[65536];
static size_t used;

static char *append(const char *text) {
    char *record = strcpy(arena + used, text);
    used += 64;
    return record;
}

static void mark_seen(char *record, int column) {
    record[column] |= 0x20;
}

int main(void) {
    for (int row = 0; row < 1000; row++) {
        char *record = append("NAME,AGE");
        if (row == 617) mark_seen(record, (signed char)192);
    }
    puts(arena + 616 * 64);
    return 0;
}
