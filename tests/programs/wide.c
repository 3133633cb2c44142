/* Places that are too large, or too many, for the debug registers. */
#include "common.h"
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>

#define PAGE 4096
#define APART __attribute__((aligned(PAGE)))
#define CHECK(holds) ((holds) ? (void)0 : (printf("line %d failed: %s\n", __LINE__, strerror(errno)), exit(1)))

volatile struct APART { long reads; char page[8192]; int flags; } db;
volatile struct row { char name[12]; int len; unsigned low : 4, high : 4; } table[100] APART, pair[2];
/* Far enough apart that no two share a slot. */
volatile int a APART, b __attribute__((aligned(64))), c __attribute__((aligned(64))), d __attribute__((aligned(64))),
    e __attribute__((aligned(64))), f __attribute__((aligned(64)));
volatile int initialized[3000] = {1, 2, 3, [2999] = 4};
volatile long slots[512] APART;
char big[64 << 20] APART;
volatile struct block { int words[2000]; } *volatile block;
struct APART { pthread_mutex_t lock; pthread_cond_t changed; int word; volatile long count; char rest[500]; } guarded;
__thread volatile char own[20000];
long rounds, *filled;

static void pause_ms(long milliseconds) { usleep(milliseconds * 1000); }
static void *sleep_for_ever(void *unused) { return pause(), NULL; }

/* Gives a comparison time to come. A test with a gate ends the wait itself, once it has seen what it waits for. */
static void await_scan(void) {
    if (getenv("GATE")) getchar();
    else pause_ms(350);
}

NOINLINE void honest(int index) { db.page[index] = 'h'; } /* @honest */
NOINLINE void stray(char value) { db.page[2458] = value; BARRIER(); } /* @stray */
NOINLINE void wipe(void *to, int value, size_t len) { memset(to, value, len); BARRIER(); }
NOINLINE void copy(void *to, const void *from, size_t len) { memcpy(to, from, len); BARRIER(); }
NOINLINE void fill(volatile char *bytes, int index) { bytes[index] = 9; }

NOINLINE int on_stack(int index) {
    volatile char local[6000];
    fill(local, index);
    local[index + 1] = 8;
    return local[index];
}

NOINLINE int descend(int depth) {
    volatile int level = depth;
    return depth < 8 ? descend(depth + 1) + level : level;
}

NOINLINE void *race(void *index) {
    for (long i = 0; i < rounds; i++) __atomic_fetch_add(&slots[100], 1, __ATOMIC_RELAXED);
    return index;
}

NOINLINE void *hammer(void *index) {
    for (long i = 1;; i++) {
        slots[(long)index] = i;
        initialized[(long)index + 8]++;
        CHECK(slots[(long)index] == i && initialized[(long)index + 8] == (int)i && initialized[2999] == 4);
    }
}

void *sleep_in_epoll(void *index) {
    struct epoll_event event;
    CHECK(epoll_wait(epoll_create1(0), &event, 1, 600) == 0);
    return index;
}

int ends[2];

void *send_in_halves(void *index) {
    CHECK(write(ends[1], "first half", 10) == 10);
    pause_ms(50);
    db.page[5000] = 1;
    CHECK(write(ends[1], "later half", 10) == 10);
    return index;
}

int pipes[3][2];

/* Even threads read into the page, and odd ones store to it and feed them, while a timer interrupts them all. */
void *relay(void *index) {
    long pair = (long)index / 2;
    for (int i = 0; i < rounds; i++) {
        int often_the_same = i / 2;
        if ((long)index % 2 == 0) CHECK(read(pipes[pair][0], (char *)db.page + 100 * pair, 4) == 4);
        else db.page[1000 + pair] = i, CHECK(write(pipes[pair][1], &often_the_same, 4) == 4), usleep(i % 3 ? 0 : 30);
    }
    return index;
}

void ignore(int signal) { (void)signal; }

void *contend(void *index) {
    for (long i = 0; i < rounds; i++) {
        CHECK(pthread_mutex_lock(&guarded.lock) == 0);
        guarded.count++;
        if (i % 8 == 0) usleep(100);
        CHECK(pthread_mutex_unlock(&guarded.lock) == 0);
    }
    return index;
}

void *take_turns(void *index) {
    CHECK(pthread_mutex_lock(&guarded.lock) == 0);
    for (long i = 0; i < rounds; i++) {
        while (guarded.count % 2 != (long)index) CHECK(pthread_cond_wait(&guarded.changed, &guarded.lock) == 0);
        guarded.count++;
        pthread_cond_broadcast(&guarded.changed);
    }
    pthread_mutex_unlock(&guarded.lock);
    return index;
}

void *die_holding(void *index) { return pthread_mutex_lock(&guarded.lock) ? NULL : index; }
void *use_own(void *index) { return own[19999] = own[3] = 1, index; }
void *use_stack(void *index) { return on_stack(100), index; }
void on_signal(int signal) { db.page[signal] = 1; }

static void make_lock(int protocol, int robustness, int sharing) {
    pthread_mutexattr_t how;
    pthread_mutexattr_init(&how);
    pthread_mutexattr_setprotocol(&how, protocol);
    pthread_mutexattr_setrobust(&how, robustness);
    pthread_mutexattr_setpshared(&how, sharing);
    pthread_mutex_init(&guarded.lock, &how);
}

static void *map(void *at, size_t len, int flags, int fd) {
    void *mapped = mmap(at, len, PROT_READ | PROT_WRITE, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    CHECK(mapped != MAP_FAILED);
    return mapped;
}

/* Kills the process for any call by which its pages are set up. */
static void forbid_set_up(void) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mremap, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void places(int argc, char **argv) {
    SCENE("stray") honest(0), db.reads++, stray(7), db.flags = 1, stray(7), honest(8191);
    SCENE("again") for (int value = 1; value <= 3; value++) stray(value), await_scan();
    SCENE("table") {
        table[3].len = 5, table[40].name[11] = 'x', table[70].len = -1, table[99].len = 2;
        table[5].low = 1, table[6].high = 2, pair[1].len = 4, pair[0].name[0] = 1;
    }
    SCENE("six") a = 1, b = 2, c = 3, d = 4, e = 5, f = 6;
    SCENE("data") initialized[2] = 30, initialized[2999] = 40, CHECK(initialized[1] == 2);
    SCENE("heap") {
        volatile struct block *first = calloc(1, sizeof *block), *second = calloc(1, sizeof *block);
        block = first, first->words[10] = 1, second->words[11] = 2;
        block = second, first->words[12] = 3, second->words[13] = 4;
    }
    SCENE("stack") on_stack(10), wipe(big, 0, 1), on_stack(5000), in_threads(1, use_stack);
    SCENE("recursion") descend(1);
    SCENE("memset") wipe(big + 100, 'x', ARGUMENT(1000));
    SCENE("memcpy") memset(big + (32 << 20), 'y', ARGUMENT(1000)), copy(big + 100, big + (32 << 20), ARGUMENT(1000));
    SCENE("wipe_table") wipe((void *)&table[50], 0xff, 10 * sizeof *table);
    SCENE("signal") signal(SIGUSR1, on_signal), raise(SIGUSR1);
    SCENE("signal_stack") {
        stack_t stack = {.ss_sp = big, .ss_size = 1 << 16};
        struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK};
        CHECK(sigaltstack(&stack, NULL) == 0 && sigaction(SIGUSR1, &action, NULL) == 0 && raise(SIGUSR1) == 0);
    }
    SCENE("read") {
        CHECK(pipe(ends) == 0);
        for (long i = 0; i < ARGUMENT(1); i++) CHECK(write(ends[1], "same", 4) == 4 && read(ends[0], (char *)db.page + 40, 9) == 4);
    }
    SCENE("fork") {
        int status;
        initialized[1] = 10;
        if (fork() == 0) initialized[1] = 20, _exit(initialized[0] != 1);
        CHECK(wait(&status) > 0 && status == 0);
        initialized[1] = 30;
    }
}

static void mappings(int argc, char **argv) {
    SCENE("discard") {
        block = map(NULL, 4 * PAGE, MAP_PRIVATE, -1), block->words[1] = 1;
        CHECK(madvise((void *)block, PAGE, MADV_DONTNEED) == 0);
        block->words[2] = 2;
    }
    SCENE("remap") {
        char *whole = map(NULL, 16 * PAGE, MAP_PRIVATE, -1), *elsewhere = map(NULL, 64 * PAGE, MAP_PRIVATE, -1);
        volatile struct block *was = block = (void *)(whole + PAGE);
        block->words[1] = 1;
        CHECK(mremap(whole, 16 * PAGE, 64 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
        block = (void *)(elsewhere + PAGE), block->words[1] = 2;
        map(whole, 16 * PAGE, MAP_PRIVATE | MAP_FIXED, -1), was->words[1] = 9;
        CHECK(munmap(elsewhere, 64 * PAGE) == 0);
        map(elsewhere, 64 * PAGE, MAP_PRIVATE | MAP_FIXED, -1), block->words[1] = 3;
        map(elsewhere, 64 * PAGE, MAP_PRIVATE | MAP_FIXED, -1), block->words[1] = 4;
    }
    SCENE("shared") {
        block = map(NULL, 2 * PAGE, MAP_SHARED, -1), block->words[1] = 1;
        if (fork() == 0) block->words[1] = 2, _exit(0);
        wait(NULL), block->words[1] = 3;
    }
    SCENE("file") {
        int fd = fileno(tmpfile());
        CHECK(ftruncate(fd, 2 * PAGE) == 0);
        block = map(NULL, 2 * PAGE, MAP_SHARED, fd);
        CHECK(pwrite(fd, "\5", 1, 40) == 1);
    }
}

static void threads(int argc, char **argv) {
    rounds = ARGUMENT(100);
    SCENE("race") in_threads(6, race), printf("%ld\n", slots[100]);
    SCENE("sleepers") {
        pthread_t sleepers[20];
        for (int i = 0; i < 20; i++) pthread_create(&sleepers[i], NULL, sleep_in_epoll, NULL);
        for (int i = 0; i < 50; i++) pause_ms(2), honest(i);
        for (int i = 0; i < 20; i++) pthread_join(sleepers[i], NULL);
    }
    SCENE("halves") {
        pthread_t sender;
        CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
        pthread_create(&sender, NULL, send_in_halves, NULL);
        CHECK(recv(ends[0], (char *)db.page + 10, 20, MSG_WAITALL) == 20);
        pthread_join(sender, NULL);
    }
    SCENE("relay") {
        signal(SIGALRM, ignore), ualarm(2000, 2000);
        for (int i = 0; i < 3; i++) CHECK(pipe(pipes[i]) == 0);
        in_threads(6, relay);
    }
    SCENE("mutex") in_threads(3, contend), printf("%ld\n", guarded.count);
    SCENE("shared_mutex") {
        make_lock(PTHREAD_PRIO_NONE, PTHREAD_MUTEX_STALLED, PTHREAD_PROCESS_SHARED);
        in_threads(3, contend), printf("%ld\n", guarded.count);
    }
    SCENE("inheriting_mutex") {
        make_lock(PTHREAD_PRIO_INHERIT, PTHREAD_MUTEX_STALLED, PTHREAD_PROCESS_PRIVATE);
        in_threads(3, contend), printf("%ld\n", guarded.count);
    }
    SCENE("condition") in_threads(2, take_turns), printf("%ld\n", guarded.count);
    SCENE("robust") {
        make_lock(PTHREAD_PRIO_NONE, PTHREAD_MUTEX_ROBUST, PTHREAD_PROCESS_PRIVATE);
        in_threads(1, die_holding);
        CHECK(pthread_mutex_lock(&guarded.lock) == EOWNERDEAD);
    }
    SCENE("own") in_threads(3, use_own);
#ifdef RAW_FUTEX
    SCENE("wake_op") {
        int other = 0, add_five = FUTEX_OP(FUTEX_OP_ADD, 5, FUTEX_OP_CMP_EQ, 0);
        CHECK(syscall(SYS_futex, &other, FUTEX_WAKE_OP_PRIVATE, 1, 1, &guarded.word, add_five) == 0 && guarded.word == 5);
    }
#endif
}

int main(int argc, char **argv) {
    SCENE("seccomp") forbid_set_up();
    SCENE("unprivileged") CHECK(setuid(65534) == 0);
    SCENE("filled") {
        filled = malloc(ARGUMENT(1) << 20);
        for (long i = 0, words = (ARGUMENT(1) << 20) / 8; i < words; i++) filled[i] = i;
    }
    SCENE("hammer") {
        pthread_t thread;
        for (long i = 0; i < 2; i++) pthread_create(&thread, NULL, hammer, (void *)i);
        gate();
        return 0;
    }
    gate();
    double start = now();
    places(argc, argv), mappings(argc, argv), threads(argc, argv);
    SCENE("seccomp") initialized[1] = 5;
    SCENE("unprivileged") initialized[1] = 5, printf("%d\n", dup(0));
    SCENE("neighbour") {
        fcntl(0, F_SETFL, O_NONBLOCK);
        for (char line; read(0, &line, 1) < 0 && now() - start < ARGUMENT(60);)
            for (int i = 0; i < 100; i++) db.reads++;
        stray(1);
    }
    long count = ARGUMENT(1);
    start = now();
    SCENE("hits") for (long i = 0; i < count; i++) slots[7] = i;
    SCENE("neighbours") for (long i = 0; i < count; i++) db.reads = i;
    SCENE("computes") for (long i = 0; i < count; i++) a = db.page[i % 8192];
    SCENE("syscalls") for (long i = 0; i < count; i++) getppid();
    SCENE("in_company") {
        pthread_create(&(pthread_t){0}, NULL, sleep_for_ever, NULL);
        for (long i = 0; i < count; i++) slots[7] = i;
    }
    if (getenv("TIMED")) fprintf(fopen(getenv("TIMED"), "w"), "%f\n", now() - start);
    return 0;
}
