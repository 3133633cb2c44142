/* One thread clears too much, and another dies of it. */
#include "bug.h"

struct shared { int counts[6]; int *total; } shared;
int total;

APART void *reset(void *count) {
    for (long i = 0; i < (long)count; i++) shared.counts[i] = 0; /* @culprit */
    return NULL;
}

APART void *add(void *unused) {
    *shared.total += 1;
    return unused;
}

int main(void) {
    shared.total = &total;
    for (long count = 6; count <= 8; count += 2) {
        pthread_t thread;
        pthread_create(&thread, NULL, reset, (void *)count);
        pthread_join(thread, NULL);
        pthread_create(&thread, NULL, add, NULL);
        pthread_join(thread, NULL);
    }
}
