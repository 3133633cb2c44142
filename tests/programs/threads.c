#include "common.h"
#include <sys/epoll.h>

volatile int owner;
volatile int done;
static long rounds;
static pthread_barrier_t start;
static int stores, handled;

static void *race(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    int id = thread_id();
    pthread_barrier_wait(&start);
    for (long i = 0; i < rounds; i++) owner = id;
    return unused;
}

static void *store_once(void *unused) {
    owner = __atomic_add_fetch(&stores, 1, __ATOMIC_SEQ_CST);
    return unused;
}

/* Starts threads without pause. They store only once `done` is 1, and it ends at 2. */
static void *maybe_store(void *unused) { return done == 1 ? store_once(unused) : unused; }
static void *churn(void *unused) {
    while (done < 2) in_threads(4, maybe_store);
    return unused;
}

static void *hammer(void *unused) {
    while (!done) owner++;
    return unused;
}

static void *replace_program(void *unused) {
    owner = 1;
    execl("/proc/self/exe", "threads", "once", NULL);
    return unused;
}

static void on_signal(int number) { handled += number > 0, owner = handled; }

int main(int argc, char **argv) {
    pthread_t threads[2000];
    rounds = ARGUMENT(10);
    SCENE("race") {
        /* Half the threads are there before a test attaches, and half come after. */
        pthread_barrier_init(&start, NULL, 64);
        for (int i = 0; i < 64; i++) {
            if (i == 32) gate();
            pthread_create(&threads[i], NULL, race, NULL);
        }
        for (int i = 0; i < 64; i++) pthread_join(threads[i], NULL);
    }
    SCENE("many") {
        int count = rounds;
        rounds = 1;
        pthread_barrier_init(&start, NULL, count + 1);
        for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, race, NULL);
        gate();
        pthread_barrier_wait(&start);
        for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
    }
    SCENE("churn") {
        for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, churn, NULL);
        gate();
        done = 1;
        while (__atomic_load_n(&stores, __ATOMIC_SEQ_CST) < 200) usleep(1000);
        done = 2;
        for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
        printf("%d\n", stores);
    }
    SCENE("hammer") {
        for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, hammer, NULL);
        gate();
        done = 1;
        for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    }
    SCENE("forks") {
        for (int i = 0; i < rounds; i++)
            if (fork() == 0) owner = getpid(), _exit(0);
        while (wait(NULL) > 0) {}
    }
    SCENE("once") owner = 2;
    SCENE("exec") in_threads(1, replace_program);
    SCENE("signals") {
        signal(SIGRTMIN + 3, on_signal);
        int parent = getpid();
        if (fork() == 0) {
            for (int i = 0; i < rounds; i++)
                while (sigqueue(parent, SIGRTMIN + 3, (union sigval){0})) usleep(100);
            _exit(0);
        }
        while (*(volatile int *)&handled < rounds) usleep(1000);
        printf("%d\n", handled);
    }
    SCENE("epoll") {
        struct epoll_event event = {.events = EPOLLIN};
        int poller = epoll_create1(0);
        epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event);
        say("ready");
        return epoll_wait(poller, &event, 1, -1) == 1 ? 0 : 9;
    }
    SCENE("orphaned") {
        pthread_barrier_init(&start, NULL, 1);
        pthread_create(&threads[0], NULL, race, NULL);
        pthread_exit(NULL);
    }
    return 0;
}
