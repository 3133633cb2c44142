/* This program crashes in lookup(), long after set_name() has overrun cache.name. */
#include <stdlib.h>
#include <string.h>

struct entry { int key; struct entry *next; };
struct { char name[16]; struct entry *head; } cache;
struct entry *recent;

void set_name(const char *name) { strcpy(cache.name, name); }

void refresh(void) { recent = cache.head; }

int lookup(int key) {
    for (struct entry *entry = recent; entry; entry = entry->next)
        if (entry->key == key) return 1;
    return 0;
}

int main(void) {
    cache.head = calloc(1, sizeof *cache.head);
    set_name("administrator.remote");
    refresh();
    return lookup(7);
}
