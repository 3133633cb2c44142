/* A name runs over the pointer behind it, inside one struct. */
#include "bug.h"

struct entry { int key; struct entry *next; };
struct { char name[16]; struct entry *head; } cache;

APART void set_name(const char *name) {
    strcpy(cache.name, name); /* @culprit */
}

APART int lookup(int key) {
    for (struct entry *entry = cache.head; entry; entry = entry->next)
        if (entry->key == key) return 1;
    return 0;
}

int main(void) {
    cache.head = calloc(1, sizeof *cache.head);
    set_name("short");
    lookup(1);
    set_name("AAAAAAAAAAAAAAAAAAAAAAA");
    return lookup(2);
}
