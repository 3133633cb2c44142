/* Threads that write one place at once, and instructions whose values only their registers tell.
   In the racing scenes each thread knows what its own writes did, and prints that at the end. */
#include "common.h"
#include <immintrin.h>
#include <sched.h>

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define MAX_ROUNDS 20000

int balance = 10, refs;
volatile long word = 1000;
struct { volatile long own[2]; } __attribute__((aligned(16))) apart;
int lanes[16] __attribute__((aligned(64)));
struct { char name[8], key[8]; } account __attribute__((aligned(64))) = {"ann", "sesame"};
static long rounds;
static int refills, done;
static pthread_barrier_t start;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct { int tid; long found[MAX_ROUNDS]; } truth[4];

/* Spins, so as to react while the other thread is still in its trap, but leaves a busy CPU to others. */
#define AWAIT(condition) for (long spins = 1; !(condition); spins++) if (spins % 20000 == 0) sched_yield()

/* Spreads the threads over the CPUs, and lets them start together. */
static long begin(void *argument) {
    long self = (long)argument, seen = 0;
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&own);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == self % CPU_COUNT(&allowed)) CPU_SET(cpu, &own);
    sched_setaffinity(0, sizeof own, &own);
    truth[self].tid = thread_id();
    pthread_barrier_wait(&start);
    return self;
}

static void race(int threads, void *(*job)(void *)) {
    pthread_barrier_init(&start, NULL, threads);
    in_threads(threads, job);
}

/* A line for each thread: its id, then the value that each of its writes found. */
static void print_truth(int threads) {
    for (int self = 0; self < threads; self++) {
        printf("%d", truth[self].tid);
        for (long i = 0; i < rounds; i++) printf(" %ld", truth[self].found[i]);
        puts("");
    }
}

/* One thread overdraws the balance, and the other refills it at once. */
static void *overdraw_or_refill(void *argument) {
    if (begin(argument) == 0) {
        for (long i = 0; i < rounds; i++) {
            __atomic_sub_fetch(&balance, 100, __ATOMIC_RELAXED);
            AWAIT(LOAD(refills) > i);
        }
    } else {
        for (long i = 0; i < rounds; i++) {
            AWAIT(LOAD(balance) < 0);
            __atomic_add_fetch(&balance, 100, __ATOMIC_RELAXED);
            __atomic_add_fetch(&refills, 1, __ATOMIC_RELEASE);
        }
    }
    return NULL;
}

static void *hold_and_drop(void *argument) {
    begin(argument);
    for (long i = 0; i < rounds; i++) {
        __atomic_add_fetch(&refs, 1, __ATOMIC_RELAXED);
        if (__atomic_sub_fetch(&refs, 1, __ATOMIC_ACQ_REL) == 0) __atomic_add_fetch(&done, 1, __ATOMIC_RELAXED);
    }
    return NULL;
}

/* Two threads count up in turns, each by another instruction as its turn comes. */
static void *take_turns(void *argument) {
    long self = begin(argument);
    for (long i = 0; i < rounds; i++) {
        long old = truth[self].found[i] = 1000 + 2 * i + self, new = old + 1, scratch = new;
        AWAIT(word == old);
        switch (i / 8 % 9) {
        case 0: word = new; break;
        case 1: __asm__ volatile("lock incq %0" : "+m"(word)); break;
        case 2: __asm__ volatile("subq $-1, %0" : "+m"(word)); break;
        case 3: __asm__ volatile("lock xorq %1, %0" : "+m"(word) : "r"(old ^ new)); break;
        case 4: __asm__ volatile("xchgq %1, %0" : "+m"(word), "+r"(scratch)); break;
        case 5: __sync_bool_compare_and_swap(&word, old, new); break;
        case 6: __asm__ volatile("movq %1, %0" : "=m"(word) : "x"(new)); break;
        case 7: __asm__ volatile("stc; adcq $0, %0" : "+m"(word)); break;
        default: {
            volatile long *to = &word, *from = &scratch;
            long count = 1;
            __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
        }
        }
    }
    return NULL;
}

static void *fetch_and_add(void *argument) {
    long self = begin(argument);
    for (long i = 0; i < rounds; i++) truth[self].found[i] = __atomic_fetch_add(&word, 1, __ATOMIC_RELAXED);
    return NULL;
}

static void *add_under_lock(void *argument) {
    long self = begin(argument);
    for (long i = 0; i < rounds; i++) {
        pthread_mutex_lock(&lock);
        truth[self].found[i] = word;
        if (i % 2) __asm__ volatile("incq %0" : "+m"(word));
        else word = word + 1;
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static void *add_to_own_member(void *argument) {
    long self = begin(argument);
    for (long i = 0; i < rounds; i++) __asm__ volatile("incq %0" : "+m"(apart.own[self]));
    return NULL;
}

/* One thread raises a flag, and the other lowers it again by storing the value that it had. */
static void *raise_or_lower(void *argument) {
    long self = begin(argument);
    for (long i = 0; i < rounds; i++) {
        AWAIT(word == 1000 + self);
        word = 1001 - self;
    }
    return NULL;
}

/* Every kind of read-modify-write in one thread. Prints the value after each. */
#define STEP(instruction) do { \
    long a = word, b = 77, c = 3; \
    __asm__ volatile(instruction : "+m"(word), "+a"(a), "+b"(b), "+c"(c) : : "cc", "rdx"); \
    printf("%ld ", word); } while (0)
static void every_form(void) {
    STEP("addq $5, %0"); STEP("lock subq %2, %0"); STEP("incl %0"); STEP("lock decw %0"); STEP("andq $-2, %0");
    STEP("lock orb %%bl, %0"); STEP("xorq %2, %0"); STEP("negq %0"); STEP("lock notq %0"); STEP("lock xaddq %2, %0");
    STEP("xchgq %2, %0"); STEP("lock cmpxchgq %3, %0"); STEP("incq %1; lock cmpxchgq %2, %0");
    STEP("lock btsq $40, %0"); STEP("btcq %3, %0"); STEP("lock btrq %3, %0"); STEP("shlq %%cl, %0"); STEP("sarq $1, %0");
    STEP("shrl $2, %0"); STEP("rolq $31, %0"); STEP("rorw %%cl, %0"); STEP("shlb $0, %0"); STEP("stc; adcq %2, %0");
    STEP("stc; sbbl $1, %0"); STEP("shldq $4, %2, %0"); STEP("movq %1, %%rdx; shrq $32, %%rdx; lock cmpxchg8b %0");
    STEP("movl $9, %%ebx; lock xaddq %2, %0"); STEP("subq %1, %0"); STEP("decq %0");
}

static inline void settle(void) { BARRIER(); }

/* Each function stores to every element of `lanes` but the second, and then only to the second. */
__attribute__((target("avx2"))) NOINLINE static void masked_avx(void) {
    __m256i second = _mm256_setr_epi32(0, -1, 0, 0, 0, 0, 0, 0), others = ~second;
    for (int i = 0; i < 3; i++) _mm256_maskstore_epi32(lanes, others, _mm256_set1_epi32(9)), settle();
    _mm_maskstore_ps((float *)lanes, _mm256_castsi256_si128(others), _mm_set1_ps(1)), settle();
    _mm_maskmoveu_si128(_mm_set1_epi32(9), _mm256_castsi256_si128(others), (char *)lanes), settle();
    for (int i = 0; i < 2; i++) _mm256_maskstore_epi32(lanes, second, _mm256_set1_epi32(7)), settle();
}

__attribute__((target("avx512f,avx512bw"))) NOINLINE static void masked_avx512(void) {
    __m512i nines = _mm512_set1_epi32(9), backwards = _mm512_setr_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    _mm512_mask_storeu_epi32(lanes, ~2, nines), settle();
    _mm512_mask_storeu_epi8(lanes, ~0xf0L, nines), settle();
    _mm512_mask_compressstoreu_epi32(lanes, 0x100, nines), settle();
    _mm512_mask_i32scatter_epi32(lanes, ~(1 << 14), backwards, nines, 4), settle();
    _mm512_mask_storeu_epi32(lanes, 2, _mm512_set1_epi32(7)), settle();
    _mm512_mask_i32scatter_epi32(lanes, 0xffff, backwards, _mm512_set1_epi32(8), 4);
}

/* Fills the first element as glibc's memset does, with a mask that a general register has too. */
__attribute__((naked)) static void fill_short_run(void) {
    __asm__("lea lanes(%rip), %rax; mov $15, %ecx; kmovq %rcx, %k1; vmovdqu8 %zmm16, (%rax){%k1}; ret");
}

/* The kernel writes `len` bytes of 1 at `to`. */
static void read_ones(volatile void *to, int len) {
    int ends[2];
    char ones[64];
    memset(ones, 1, sizeof ones);
    if (pipe(ends) || write(ends[1], ones, len) != len || read(ends[0], (void *)to, len) != len) abort();
}

struct request { char line[8]; volatile int is_admin; } *volatile current;
__thread volatile int per_thread;

NOINLINE static void serve(int len, int exits) {
    struct request request = {.is_admin = 0};
    read_ones(&request, len);
    if (exits) exit(0);
}

static int *volatile lent;

static void *overrun_lent(void *unused) {
    while (!lent) {}
    read_ones(lent, 4);
    lent = NULL;
    return unused;
}

/* Another thread's system call writes the local while its own thread makes none. */
NOINLINE static void lend(void) {
    int is_admin = 0;
    pthread_t other;
    pthread_create(&other, NULL, overrun_lent, NULL);
    BARRIER();
    for (lent = &is_admin; lent;) {}
    getppid();
}

/* Its buffer lies where `serve` had its request. */
NOINLINE static void reuse_stack(void) {
    volatile char buffer[64];
    read_ones(buffer, sizeof buffer);
}

static void *overrun_thread_local(void *unused) {
    read_ones(&per_thread, 4);
    return unused;
}

NOINLINE struct request *request_new(void) { return calloc(1, sizeof(struct request)); }

int main(int argc, char **argv) {
    rounds = ARGUMENT(100);
    if (rounds > MAX_ROUNDS) return 2;
    SCENE("overdraw") race(2, overdraw_or_refill);
    SCENE("refs") race(3, hold_and_drop), printf("%d\n", done);
    SCENE("turns") race(2, take_turns), print_truth(2);
    SCENE("tickets") race(4, fetch_and_add), print_truth(4);
    SCENE("locked") race(4, add_under_lock), print_truth(4);
    SCENE("apart") race(2, add_to_own_member);
    SCENE("flag") race(2, raise_or_lower);
    SCENE("forms") every_form();
    SCENE("avx") masked_avx();
    SCENE("avx512") masked_avx512();
    SCENE("short") fill_short_run();
    SCENE("steps") {
        char *to = (char *)&lanes[1] + 3;
        __asm__ volatile("stosl" : "+D"(to) : "a"(0x11223344) : "memory");
        to = (char *)&lanes[1];
        __asm__ volatile("std; stosl; cld" : "+D"(to) : "a"(5) : "memory");
    }
    SCENE("returns") serve(12, 0), reuse_stack(), serve(8, 0), reuse_stack();
    SCENE("lends") lend();
    SCENE("exits") serve(12, 1);
    SCENE("moves") {
        static struct request first, second;
        current = &first, read_ones(&first, 12), current = &second, read_ones(&first, 4);
    }
    SCENE("frees") {
        struct request *volatile request = request_new();
        read_ones(request, 12);
        free(request);
    }
    SCENE("thread") in_threads(1, overrun_thread_local);
    SCENE("adds") {
        read_ones(&refs, 4);
        __atomic_add_fetch(&refs, 1, __ATOMIC_RELAXED);
    }
    SCENE("beside") read_ones(&lanes[0], 4), settle(), *(volatile int *)&lanes[1] = 2;
    SCENE("neighbour") {
        __asm__ volatile("movdqa %0, %%xmm0" : : "m"(account) : "xmm0");
        return *(volatile char *)account.key != 's';
    }
    SCENE("wanders") {
        /* Counts up, and moves to another CPU now and then. */
        pthread_barrier_init(&start, NULL, 1);
        cpu_set_t allowed;
        sched_getaffinity(0, sizeof allowed, &allowed);
        gate();
        for (long i = 1; i <= 20000; i++) {
            if (i % 700 == 0) sched_setaffinity(0, sizeof allowed, &allowed), begin((void *)(i / 700 % 2));
            word = 1000 + i;
            if (i == 100 || i == 10000) gate();
        }
    }
    return 0;
}
