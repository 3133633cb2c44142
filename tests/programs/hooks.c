/* Programs that make a hook hard to keep: by their instructions, by changing their code, by a release that
   releases nothing, or by signals. Each write that is to be a hit stores the next of 1, 2, 3 and so on, and each
   that is not stores 99. */
#include "common.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/time.h>

#if defined __clang__
#define HOOKED NOINLINE
#else
#define HOOKED __attribute__((noipa))
#endif
#define PAGE 4096
#define ON_OWN_PAGE __attribute__((aligned(PAGE)))

struct item { long key, sum, spare; volatile long state; };
struct item pool[8];
void *volatile kept;
volatile int taken, returned;

HOOKED ON_OWN_PAGE struct item *take(void) { return &pool[taken++]; }
HOOKED ON_OWN_PAGE void give_back(struct item *item) { kept = item, returned++; }
HOOKED ON_OWN_PAGE void set(struct item *item, long state) { item->state = state; }

#if defined __x86_64__
/* The first instruction has the opcode byte of `jle`. */
__asm__(".text; .type vector_give_back, @function; vector_give_back: .cfi_startproc;"
        "vmovq (%rdi), %xmm0; vmovq %xmm0, 8(%rdi); ret; .cfi_endproc; .size vector_give_back, . - vector_give_back");
/* These two have a call where a uprobe would be cheapest. */
__asm__(".type calling_take, @function; calling_take: .cfi_startproc; sub $8, %rsp; .cfi_adjust_cfa_offset 8;"
        "the_call: call take; add $8, %rsp; .cfi_adjust_cfa_offset -8; ret; .cfi_endproc;"
        ".size calling_take, . - calling_take");
__asm__(".type calling_give_back, @function; calling_give_back: .cfi_startproc; call give_back; ret; .cfi_endproc;"
        ".size calling_give_back, . - calling_give_back");
struct item *calling_take(void);
void vector_give_back(struct item *), calling_give_back(struct item *);
extern const volatile unsigned char the_call;

static void instructions(int argc, char **argv) {
    SCENE("vector") {
        struct item *item = take();
        item->key = 42, set(item, 1), vector_give_back(item), set(item, 99);
        printf("%ld\n", item->sum);
    }
    SCENE("calls") {
        struct item *item = calling_take();
        set(item, 1);
        printf("%x %x\n", the_call, *(const volatile unsigned char *)calling_give_back);
        calling_give_back(item), set(item, 99);
    }
}
#else
static void instructions(int argc, char **argv) {}
#endif

static void live_once(long state) {
    struct item *item = take();
    set(item, state), give_back(item), set(item, 99);
}

static void make_writable(void *function) { mprotect(function, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC); }

static void code(int argc, char **argv) {
    extern char __executable_start;
    SCENE("writable") make_writable(give_back), live_once(1), live_once(2);
    SCENE("shared") {
        long offset = (char *)give_back - &__executable_start;
        mmap(give_back, PAGE, PROT_READ | PROT_EXEC, MAP_SHARED | MAP_FIXED, open(argv[0], O_RDONLY), offset);
        live_once(1), live_once(2);
    }
    SCENE("patched") {
        /* It returns at once from now on, as under a mock. */
#if defined __x86_64__
        const unsigned char patch[] = {0xc3};
#else
        const uint32_t patch[] = {0xd65f03c0};
#endif
        make_writable(give_back), memcpy(give_back, patch, sizeof patch);
        __builtin___clear_cache((char *)give_back, (char *)give_back + sizeof patch);
        mprotect(give_back, PAGE, PROT_READ | PROT_EXEC);
        live_once(1), live_once(2);
        printf("%d\n", returned);
    }
    SCENE("child") {
        live_once(1), make_writable(take), make_writable(give_back);
        if (fork() == 0) live_once(2), _exit(0);
        wait(NULL), live_once(3);
    }
    SCENE("only_child") fork() == 0 ? live_once(1), _exit(0) : (void)wait(NULL);
    /* The kernel reads a dropped page from the file again, without any breakpoint. */
    SCENE("dropped_ender") live_once(1), madvise(give_back, PAGE, MADV_DONTNEED), live_once(2);
    SCENE("dropped_maker") live_once(1), madvise(take, PAGE, MADV_DONTNEED), live_once(2);
}

HOOKED struct item *item_new(void) {
    struct item *item = malloc(200);
    item->key = 0;
    return item;
}

/* With a header that is known from its code, and with one that is not. */
HOOKED struct item *behind_header(void) { return (struct item *)((char *)(kept = malloc(200)) + 32); }
HOOKED struct item *behind_any_header(long bytes) { return (struct item *)((char *)(kept = malloc(200)) + bytes); }

struct owner { long id; struct item *volatile item; };

HOOKED struct owner *owner_new(void) {
    struct owner *owner = malloc(sizeof *owner);
    owner->item = NULL;
    return owner;
}

/* Writes at `offset` in the next blocks of an item's size, of which one is the block just freed. */
static void reuse(long offset) {
    for (int i = 0; i < 50; i++) set((struct item *)((char *)malloc(200) + offset), 99);
}

static void releases(int argc, char **argv) {
    volatile size_t huge = (size_t)1 << 60, none = 0;
    SCENE("stays") {
        struct item *item = item_new();
        if (!(kept = realloc(item, huge))) set(item, 1);
        if (!(kept = reallocarray(item, huge, 2))) set(item, 2);
        if (!(kept = reallocarray(item, huge, 16))) set(item, 3);
        if ((kept = realloc(item, 199)) == item) set(item, 4);
        if ((kept = reallocarray(item, 2, 100)) == item) set(item, 5);
        free(item);
        if (argc > 2) set(item, 6);
        reuse(0);
    }
    SCENE("goes") {
        struct item *moved = item_new(), *cut = item_new(), *emptied = item_new();
        set(moved, 1), set(cut, 2), set(emptied, 3);
        set(realloc(moved, 5000), 99), kept = realloc(cut, 8), kept = realloc(emptied, none);
        reuse(0), memset(malloc(170), 99, 170);
    }
    SCENE("header") set(behind_header(), 1), free(kept), reuse(32);
    SCENE("any_header") set(behind_any_header(32), 1), free(kept);
    SCENE("pointer") {
        struct owner *owner = owner_new();
        struct item *first = item_new(), *second = item_new();
        owner->item = first, set(first, 1);
        owner->item = second, set(first, 99), free(first), set(second, 2);
        free(second), reuse(0);
        set(owner->item = first = item_new(), 3);
        free(owner), set(first, 99);
    }
    SCENE("pointers") for (int i = 0; i < 5; i++) owner_new()->item = item_new();
}

HOOKED void fill(volatile char *bytes, int count) { bytes[0] = 1, bytes[count - 1] = 2; }
HOOKED void small(void) { struct { char bytes[8], rest[3000]; } local; fill(local.bytes, 8); }
HOOKED void large(void) { char bytes[10000]; fill(bytes, sizeof bytes); }

static void use_stack(int signal) {
    volatile char bytes[12000];
    for (int i = 0; i < 12000; i += 512) bytes[i] = 99;
}

/* Most of the signals come while the thread is held at the function's first instruction. */
static void call_under_signals(void (*function)(void), long count) {
    signal(SIGALRM, use_stack);
    for (long i = 0; i < count; i++) {
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 5 + i * 7 % 60}, NULL);
        function();
    }
}

struct item *volatile current;
pthread_barrier_t all_here;

static void *move_pointer(void *unused) { return current = &pool[1], set(current, 1), unused; }

HOOKED void *meet(void *unused) {
    volatile long local = 1;
    kept = (void *)&local;
    pthread_barrier_wait(&all_here);
    return (void *)local;
}

/* gcc splits the first function and inlines its body into its head again. It inlines the second's recursion. */
long (*volatile pass_on)(long) = labs;
static long split(long n) {
    if (pass_on(n) % 4) return printf("%ld %ld\n", n, pass_on(n + 1));
    return 7;
}
long recursive(long n) { return n < 2 ? n : recursive(n - 1) + recursive(n - 2); }
long (*volatile functions[])(long) = {split, recursive};

int main(int argc, char **argv) {
    if (getenv("GATE")) make_writable(take);
    gate();
    instructions(argc, argv), code(argc, argv), releases(argc, argv);
    SCENE("small") call_under_signals(small, ARGUMENT(1));
    SCENE("large") call_under_signals(large, ARGUMENT(1));
    SCENE("moves") in_threads(1, move_pointer);
    SCENE("moves_alone") move_pointer(NULL);
    SCENE("meet") pthread_barrier_init(&all_here, NULL, ARGUMENT(2)), in_threads(ARGUMENT(2), meet);
    SCENE("inlined") for (long i = 0; i < 8; i++) functions[0](i), functions[1](i);
}
