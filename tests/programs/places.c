#include "common.h"
#include <setjmp.h>

struct config { long id; volatile int limit; struct config *volatile next; };
struct config first, second, third;
struct config *volatile cfg;
__thread volatile int mine = 5;
static jmp_buf escape;
volatile int sink;

NOINLINE int parse(int given) {
    static volatile int calls;
    volatile int len = given;
    calls++;
    len += 10;
    if (given == 2) longjmp(escape, 1);
    return len;
}

NOINLINE int other(void) {
    static volatile int calls;
    volatile int scribble[32];
    for (int i = 0; i < 32; i++) scribble[i] = -1;
    return calls += 100;
}

NOINLINE int recurse(int depth) {
    volatile int level = depth;
    return depth ? recurse(depth - 1) + level : 0;
}

NOINLINE void configure(struct config *target, int limit) {
    target->limit = limit; /* @configure */
}

static void *write_through(void *pointer) {
    *(volatile int *)pointer = 42;
    return NULL;
}

NOINLINE int lend(void) {
    volatile int lent = 1;
    pthread_t thread;
    pthread_create(&thread, NULL, write_through, (void *)&lent);
    pthread_join(thread, NULL);
    return lent;
}

NOINLINE int in_register(int seed) {
    int total = seed;
    for (int i = 0; i < sink + 3; i++) total += other();
    return total;
}

static void *set_own(void *index) {
    mine = 100 + (long)index;
    close(-1);
    return NULL;
}

static void *call_often(void *unused) {
    for (int i = 0; i < 20; i++) parse(1), other();
    return unused;
}

static inline __attribute__((always_inline)) void twice_inlined(int value) { sink = value * sink + 1; }

int main(int argc, char **argv) {
    SCENE("pinned") cfg = &first;
    gate();
    SCENE("pinned") first.limit = 1, cfg = &second, first.limit = 2, second.limit = 3;
    SCENE("pointer") {
        first.limit = 1;
        cfg = &first, first.limit = 2;
        cfg = &second, first.limit = 3, second.limit = 4;
        cfg = NULL, second.limit = 5;
    }
    SCENE("chain") {
        cfg = &first, first.next = &second, second.limit = 1;
        first.next = &third, second.limit = 2, third.limit = 3;
    }
    SCENE("tls") mine = 6, in_threads(3, set_own);
    SCENE("locals") {
        parse(1), other();
        if (!setjmp(escape)) parse(2);
        other(), parse(3), other();
    }
    SCENE("callers") in_threads(ARGUMENT(4), call_often);
    SCENE("recurse") recurse(6);
    SCENE("lend") lend(), other();
    SCENE("parameter") configure(&first, 1), first.limit = 7, configure(&second, 2), second.limit = 8;
    SCENE("register") sink = in_register(argc);
    SCENE("inlined") twice_inlined(1), other(), twice_inlined(2);
    SCENE("strlen") for (int i = 0; i < 3; i++) {
        char *volatile text = argv[0];
        sink = strlen(text);
    }
    SCENE("fork") {
        first.limit = 1;
        if (fork() == 0) first.limit = 2, _exit(0);
        wait(NULL);
        first.limit = 3;
    }
    return 0;
}
