/* A system call overruns a buffer into the local beside it, and the call that owns the local makes no other. */
#include "common.h"

static int input[2];
static char *volatile lent;
static volatile int is_filled;

static void *overrun(void *unused) {
    while (!lent) {}
    is_filled = read(input[0], lent, 16) == 16;
    return NULL;
}

NOINLINE void owner(int argc, char **argv) {
    struct { char buffer[8]; volatile long guard; } local;
    SCENE("new_thread") pthread_create(&(pthread_t){0}, NULL, overrun, NULL);
    local.guard = 1;
    lent = local.buffer;
    SCENE("returns") overrun(NULL);
    SCENE("exits") overrun(NULL), exit(0);
    while (!is_filled) {}
}

int main(int argc, char **argv) {
    if (pipe(input) != 0 || write(input[1], (long[]){0, 2}, 16) != 16) return 1;
    SCENE("old_thread") pthread_create(&(pthread_t){0}, NULL, overrun, NULL), usleep(20000);
    owner(argc, argv);
    return 0;
}
