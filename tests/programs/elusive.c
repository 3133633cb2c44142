/* Writes that are easy to miss, and memory that is not what it was. */
#include "common.h"
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>

volatile long total, guard;
volatile long *cell;
struct { char text[16]; long limit; } record = {"", 5};
struct pool { volatile long users; } pool;
static pthread_barrier_t all_there;

static void count_to(long last) {
    for (long i = 1; i <= last; i++) total = i;
}

NOINLINE void mark(void) { BARRIER(); }

NOINLINE void tally(void) {
    volatile int step = 0;
    for (int i = 1; i <= 5; i++) step = i;
}

/* The child writes the variable after the parent's call is over, and its memory used again. */
NOINLINE int split(int gate[2]) {
    volatile int mine = 0;
    mark();
    mine = 1; /* @split */
    if (fork() == 0) {
        char byte;
        if (read(gate[0], &byte, 1) == 1) mine = 7, mine = 8;
        _exit(0);
    }
    return mine;
}

NOINLINE void scribble(void) {
    volatile char junk[256];
    for (int i = 0; i < 256; i++) junk[i] = 1;
}

NOINLINE void leave(struct pool *from) { from->users--; }

static void *come_and_go(void *unused) {
    for (int i = 0; i < 200; i++) {
        for (int k = 0; k < 10; k++) pool.users++;
        leave(&pool);
    }
    return unused;
}

static void *join_crowd(void *unused) {
    total = 0;
    pthread_barrier_wait(&all_there);
    return unused;
}

static int write_unseen(void *unused) {
    usleep(200000);
    total = 0;
    guard = 1;
    return unused != NULL;
}

static long *map_page(int flags, int file, void *where) {
    return mmap(where, 4096, PROT_READ | PROT_WRITE, flags | (where ? MAP_FIXED : 0), file, 0);
}

int main(int argc, char **argv) {
    int pipes[2], file = memfd_create("page", 0);
    char byte = 0;
    if (pipe(pipes) || ftruncate(file, 4096)) return 99;
    SCENE("daemon") {
        for (int generations = ARGUMENT(1); generations > 0; generations--)
            if (fork()) _exit(0);
        usleep(5000);
        count_to(100);
    }
    SCENE("crowd") {
        pthread_barrier_init(&all_there, NULL, ARGUMENT(0));
        in_threads(ARGUMENT(0), join_crowd);
    }
    SCENE("brood") {
        for (int i = 0; i < ARGUMENT(0); i++)
            if (fork() == 0) close(pipes[1]), total = 0, _exit(read(pipes[0], &byte, 1));
        close(pipes[1]);
        while (wait(NULL) > 0) {}
    }
    SCENE("untraced") {
        static char stack[1 << 16];
        int as_thread = ARGUMENT(0) ? CLONE_VM | CLONE_SIGHAND | CLONE_THREAD : SIGCHLD;
        clone(write_unseen, stack + sizeof stack, CLONE_UNTRACED | as_thread, NULL);
        while (wait(NULL) > 0 || (ARGUMENT(0) && !guard)) usleep(1000);
    }
    SCENE("tally") tally(), mark(), tally();
    SCENE("switch") {
        for (int i = 1; i <= 6; i++) {
            total = i;
            if (i % 2 == 0) mark();
        }
    }
    SCENE("forked-filter") {
        /* The parent gets 42 by a system call, and well after that the child stores the same. */
        long value = 42;
        if (fork() == 0) usleep(700000), total = 42, usleep(200000), _exit(0);
        if (write(pipes[1], &value, 8) != 8 || read(pipes[0], (void *)&total, 8) != 8) return 99;
        wait(NULL);
    }
    SCENE("split") {
        split(pipes);
        scribble();
        mark();
        if (write(pipes[1], &byte, 1) != 1) return 99;
        wait(NULL);
    }
    SCENE("pool") in_threads(4, come_and_go);
    SCENE("shared") {
        /* The child has the page at the same address, or with an argument at another. */
        cell = map_page(MAP_SHARED, file, NULL);
        *cell = 1;
        if (fork() == 0) {
            if (ARGUMENT(0)) cell = map_page(MAP_SHARED, file, NULL);
            *cell = 2;
            usleep(250000);
            _exit(0);
        }
        wait(NULL);
        *cell = 3;
    }
    SCENE("alias") {
        long *alias = map_page(MAP_SHARED, file, NULL);
        cell = map_page(MAP_SHARED, file, NULL);
        *cell = 1, *(volatile long *)alias = 2, *cell = 3;
    }
    SCENE("remap") {
        cell = map_page(MAP_SHARED, file, NULL);
        *cell = 1;
        map_page(MAP_PRIVATE | MAP_ANONYMOUS, -1, (void *)cell);
        *cell = 3;
        munmap((void *)cell, 4096);
    }
    SCENE("protect") {
        cell = map_page(MAP_PRIVATE, file, NULL);
        *cell = 1;
        mprotect((void *)cell, 4096, PROT_READ);
        mprotect((void *)cell, 4096, PROT_READ | PROT_WRITE);
        *cell = 3;
    }
    SCENE("overread") {
        volatile size_t len = 24;
        return syscall(SYS_read, open("/dev/zero", O_RDONLY), record.text, len) != 24;
    }
    SCENE("count") count_to(3);
    return 0;
}
