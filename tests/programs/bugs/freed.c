/* A count is written to a freed block, over the link of the free list. */
#include "bug.h"

struct job { long uses; long id; long spare; };

APART struct job *new_job(long id) {
    struct job *job = malloc(sizeof *job);
    *job = (struct job){0, id, 0};
    return job;
}

APART void end_job(struct job *job) { free(job); }

APART void touch(struct job *job) {
    job->uses += 3; /* @culprit */
}

int main(void) {
    struct job *first = new_job(1), *second = new_job(2);
    touch(second);
    end_job(first);
    end_job(second);
    touch(second);
    new_job(3);
    new_job(4);
}
