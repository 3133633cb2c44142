/* A failed search gives -1, which is used as an index. */
#include "bug.h"

struct table { struct table *parent; long values[6]; const char *keys[6]; };

APART int find(const struct table *table, const char *key) {
    for (int i = 0; i < 6; i++)
        if (table->keys[i] && strcmp(table->keys[i], key) == 0) return i;
    return -1;
}

APART void assign(struct table *table, const char *key, long value) {
    table->values[find(table, key)] = value; /* @culprit */
}

APART long get(const struct table *table, const char *key) {
    int index = find(table, key);
    return index >= 0 ? table->values[index] : table->parent ? get(table->parent, key) + 1 : 0;
}

int main(void) {
    static struct table globals = {.keys = {"width"}}, locals = {&globals, .keys = {"height"}};
    assign(&locals, "height", 24);
    assign(&locals, "width", 80);
    return get(&locals, "width");
}
