/* Making room in a full array moves its last element onto the pointer behind it. */
#include "bug.h"

struct queue {
    int count;
    long deadlines[4];
    FILE *log;
} queue;

APART void push_front(struct queue *queue, long deadline) {
    long *first = queue->deadlines;
    memmove(first + 1, first, queue->count * sizeof *first); /* @culprit */
    *first = deadline;
    queue->count++;
}

int main(void) {
    queue.log = fopen("/dev/null", "w");
    for (long i = 1; i <= 5; i++) push_front(&queue, 5000 * i), fprintf(queue.log, "%ld\n", i);
}
