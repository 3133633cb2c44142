/* An ordinary assignment of a wrong value, in a worker that was forked. */
#include "bug.h"

struct node { struct node *next; long value; };

APART struct node *push(struct node *list, long value) {
    struct node *node = malloc(sizeof *node);
    *node = (struct node){list, value};
    return node;
}

APART void retire(struct node *node) {
    node->next = (struct node *)0xdead0000; /* @culprit */
}

APART long sum(const struct node *node) {
    long total = 0;
    for (; node; node = node->next) total += node->value;
    return total;
}

int main(void) {
    struct node *list = NULL;
    for (int i = 0; i < 50; i++) list = push(list, i);
    if (fork() == 0) {
        retire(list->next->next->next);
        return sum(list);
    }
    wait(NULL);
    return sum(list) == 0;
}
