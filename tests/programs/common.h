/* What the test programs share. Each takes the name of one scene as its first argument. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))
#define SCENE(name) if (argc > 1 && strcmp(argv[1], name) == 0)
#define ARGUMENT(fallback) (argc > 2 ? atol(argv[2]) : (fallback))
/* Keeps the compiler from merging or dropping the accesses around it. */
#define BARRIER() __asm__ volatile("" ::: "memory")

static inline int thread_id(void) { return syscall(SYS_gettid); }

static inline void say(const char *line) {
    puts(line);
    fflush(stdout);
}

/* With GATE in the environment, says "ready" and waits for a line, so that a test can attach. */
static inline void gate(void) {
    if (getenv("GATE")) {
        /* Under Yama a plain user may otherwise attach only to descendants. */
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
        say("ready");
        getchar();
    }
}

static inline void in_threads(int count, void *(*job)(void *)) {
    pthread_t threads[count];
    for (long i = 0; i < count; i++) pthread_create(&threads[i], NULL, job, (void *)i);
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}
