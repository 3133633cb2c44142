/* `parse` crashes as it returns, and by then the stack no longer shows who overwrote its return address. */
#include <stddef.h>

static void pad(long *fields, size_t count) {
    for (size_t i = 0; i < count; i++)
        fields[i] = -1;
}

static long parse(size_t count) {
    long fields[2];
    pad(fields, count);
    return fields[0];
}

int main(void) {
    parse(2);
    parse(8);
    return 0;
}
