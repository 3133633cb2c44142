#include "common.h"
#include <fcntl.h>
#include <math.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <time.h>

volatile int counter = 7;
volatile struct __attribute__((aligned(16))) { long low, high; } pair;
volatile struct __attribute__((packed, aligned(8))) { char before; int middle; char after; } packed;
volatile struct __attribute__((aligned(8))) { char a, b, c, d, e, unwatched; } five;
volatile struct { unsigned mode : 3; int level : 4; unsigned rest : 9; } flags;
volatile struct { int id; union { int as_int; short half; }; struct { int len; } rows[3]; } state;
volatile enum color { RED, GREEN = 5, BLUE = -2 } color;
volatile bool ready;
volatile double ratio;
volatile float single;
volatile unsigned long huge;
volatile signed char tiny;
int *volatile cursor;
char buffer[4096] __attribute__((aligned(64)));
char label[8] __attribute__((aligned(8)));
volatile long far_in_bss[1 << 16];
volatile int sink;
int atomic;
struct { int count; int items[]; } flexible = {2, {1, 2}};
volatile int shared[1024] __attribute__((aligned(4096)));

NOINLINE void touched(int argument) { sink = argument; }
NOINLINE void trusted(int value) { counter = value; }
NOINLINE void rogue(int value) { counter = value; BARRIER(); }

NOINLINE void clear(void) {
#ifdef __x86_64__
    char *to = buffer;
    long count = sizeof buffer;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"('x') : "memory");
#endif
}

NOINLINE void deep(int depth, long writes) {
    if (depth > 0) deep(depth - 1, writes);
    else for (long i = 1; i <= writes; i++) counter = i;
    BARRIER();
}

NOINLINE void roomy(void) {
    volatile char room[200000];
    room[0] = 1;
    trusted(room[0]);
    BARRIER();
}

void (*handler)(void) = clear;
NOINLINE __attribute__((optimize("O2"))) void by_jump(void) { handler(); }

static void on_signal(int number) { counter = number; }

/* For the benchmark: with TIMED in the environment, writes how long the scene took to that file. */
static struct timespec began;
__attribute__((destructor)) static void write_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    FILE *file = getenv("TIMED") ? fopen(getenv("TIMED"), "w") : NULL;
    if (file) fprintf(file, "%f", now.tv_sec - began.tv_sec + (now.tv_nsec - began.tv_nsec) / 1e9), fclose(file);
}

int main(int argc, char **argv) {
    gate();
    clock_gettime(CLOCK_MONOTONIC, &began);
    SCENE("count") for (long i = 1, last = ARGUMENT(3); i <= last; i++) counter = i;
    SCENE("repeat") for (long i = 1, last = ARGUMENT(3); i <= last; i++) counter = 7;
    SCENE("deep") deep(30, ARGUMENT(1));
    SCENE("roomy") roomy();
    SCENE("same") counter = 7, counter = 8, counter = 8, counter = 9;
    SCENE("read") sink = counter, counter = 7, sink = counter, counter = 9, sink = counter;
    SCENE("call") touched(1), touched(2), touched(3);
    SCENE("needle") {
        for (long i = 1, last = ARGUMENT(100); i <= last; i++) trusted(i);
        rogue(-5);
        trusted(1);
        say("survived");
    }
    SCENE("pair") {
        pair.low = 1, pair.high = 2;
#ifdef __x86_64__
        __asm__ volatile("pcmpeqd %%xmm0, %%xmm0; movups %%xmm0, %0" : "=m"(pair) : : "xmm0");
#else
        __asm__ volatile("stp %1, %1, %0" : "=Q"(pair) : "r"(-1L));
#endif
    }
    SCENE("packed") packed.before = 1, packed.middle = 0x01020304, packed.after = 2;
    SCENE("five") five.c = 3, five.a = 1, five.unwatched = 9, five.e = 5, five.e = 5, five.b = 2, five.d = 4;
    SCENE("bits") flags.mode = 5, flags.level = -3, flags.rest = 77, flags.mode = 1, flags.level = 2;
    SCENE("members") state.id = 1, state.as_int = 2, state.rows[1].len = 3, state.rows[2].len = 4;
    SCENE("types") {
        color = BLUE, ready = true, ratio = -1.5, ratio = NAN, single = 0.1f, huge = -1, tiny = -3;
        cursor = (int *)0x1234;
        *(volatile uint64_t *)label = 0x5858005b1b6968;
    }
    SCENE("atomic") {
        __atomic_store_n(&atomic, 4, __ATOMIC_RELEASE);
        __atomic_fetch_add(&atomic, 3, __ATOMIC_SEQ_CST);
        __sync_bool_compare_and_swap(&atomic, 7, 20);
        __atomic_exchange_n(&atomic, 30, __ATOMIC_SEQ_CST);
    }
    SCENE("bss") far_in_bss[60000] = 3;
    SCENE("rep") clear(), buffer[64] = 'y', clear();
    SCENE("memset") memset(buffer, 'z', ARGUMENT(4096));
    SCENE("syscall") {
        int ends[2];
        if (pipe(ends) || write(ends[1], "abcdefghijklmnopABCDEFGHIJKLMNOP", 32) != 32) return 1;
        for (int i = 0; i < 2; i++)
            if (read(ends[0], buffer, 16) != 16) return 1; /* @read */
        usleep(ARGUMENT(0));
    }
    SCENE("signal") signal(SIGUSR1, on_signal), raise(SIGUSR1);
    SCENE("crash") counter = 1, counter = 2, *cursor = 0;
    SCENE("shared") {
        mmap((void *)shared, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        shared[0] = 1;
        if (fork() == 0) usleep(200000), shared[0] = 2, _exit(0);
        wait(NULL);
        usleep(500000);
        shared[0] = 3;
    }
    SCENE("hidden") ((volatile char *)label)[5] = 1;
    SCENE("jump") by_jump();
    SCENE("ticking") for (long i = 1;; i++) counter = i, usleep(ARGUMENT(1000));
    SCENE("idle") gate();
    return 0;
}
