/* Scenes for the checks in a replay's code. Every access to `table` is meant. */
#include "common.h"
#include <fcntl.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/uio.h>

int table[1024];
__thread int slots[64];
volatile int turn, sink;

struct node {
    long magic, rest[3];
};

NOINLINE void store(int index, int value) { ((volatile int *)table)[index] = value; }
NOINLINE int load(int index) { return ((volatile int *)table)[index]; }
NOINLINE struct node *node_new(void) { return calloc(1, sizeof(struct node)); }
NOINLINE void spoil(volatile struct node *node) { node->magic = -1; }
NOINLINE long peek(volatile struct node *node) { return node->rest[1]; }

/* A maker that calls itself, frees an object meanwhile, and may put its result behind a header. */
NOINLINE struct node *grow(int depth) {
    if (depth < 0) return (struct node *)((char *)malloc(32 + sizeof(struct node)) + 32);
    struct node *child = depth > 0 ? grow(depth - 1) : NULL, *node = malloc(sizeof *node);
    if (depth == 2) spoil(child);
    free(child);
    return node;
}

static struct node pool[8], *spare;
static int pool_used;

NOINLINE struct node *pool_get(void) {
    struct node *node = spare ? spare : &pool[pool_used++];
    if (spare) spare = (struct node *)spare->magic;
    return node;
}

NOINLINE void pool_put(struct node *node) {
    node->magic = (long)spare;
    spare = node;
}

NOINLINE void with_buffer(int index) {
    volatile int buffer[100];
    buffer[index] = index;
}

static void *fill_slot(void *number) {
    ((volatile int *)slots)[10 + (long)number] = 5;
    return NULL;
}

/* Each thread waits for the other without a syscall, so it must be preempted. */
static void *take_turns(void *number) {
    for (int round = (long)number; round < 6; round += 2) {
        while (turn != round) {}
        store(round, round + 1);
        turn = round + 1;
    }
    return NULL;
}

static void *write_by_own_id(void *unused) {
    struct iovec from = {&(int){4}, 4}, to = {&table[4], 4};
    if (process_vm_writev(thread_id(), &from, 1, &to, 1, 0) != 4) store(4, 4);
    return NULL;
}

#ifdef __x86_64__
/* Writes a function that stores `value` to its argument. */
static void emit(volatile uint8_t *code, uint8_t value) {
    uint8_t bytes[] = {0xc7, 0x07, value, 0, 0, 0, 0xc3};
    for (int i = 0; i < 7; i++) code[i] = bytes[i];
}

static void generate_code(void) {
    int file = memfd_create("code", 0), all = PROT_READ | PROT_WRITE | PROT_EXEC;
    if (ftruncate(file, 4096) != 0) exit(2);
    uint8_t *plain = mmap(NULL, 8192, all, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *flipped = plain + 4096;
    uint8_t *to_write = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    uint8_t *to_run = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    for (int round = 1; round <= 2; round++) {
        emit(plain, round);
        ((void (*)(int *))plain)(&table[0]);
        mprotect(flipped, 4096, PROT_READ | PROT_WRITE);
        emit(flipped, 10 + round);
        mprotect(flipped, 4096, PROT_READ | PROT_EXEC);
        ((void (*)(int *))flipped)(&table[1]);
        emit(to_write, 20 + round);
        ((void (*)(int *))to_run)(&table[2]);
    }
    /* This code changes the constant of its own next instruction: mov byte [rip + 2], 33. */
    memcpy(plain, "\xc6\x05\x02\0\0\0\x21", 7);
    emit(plain + 7, 0);
    ((void (*)(int *))plain)(&table[3]);
}
#endif

int main(int argc, char **argv) {
    SCENE("plain") {
        int ends[2];
        store(700, 7);
        sink = load(700) + load(3);
        if (pipe(ends) != 0 || write(ends[1], &table[700], 4) != 4 || read(ends[0], &table[9], 4) != 4) return 2;
        if (fork() == 0) return store(5, 50), 0;
        wait(NULL);
        __atomic_fetch_add(&table[700], 1, __ATOMIC_SEQ_CST);
        return 3;
    }
    SCENE("many") for (int i = 0; i < ARGUMENT(1000); i++) store(i % 1024, i);
    SCENE("locals") for (int i = 1; i <= 3; i++) with_buffer(30 * i);
    SCENE("slots") in_threads(2, fill_slot);
    SCENE("own_id") in_threads(1, write_by_own_id);
    SCENE("turns") in_threads(2, take_turns);
#ifdef __x86_64__
    SCENE("jit") generate_code();
#endif
    SCENE("nodes") {
        struct node *nodes[200];
        for (int i = 0; i < 200; i++) nodes[i] = node_new();
        spoil(nodes[150]);
        for (int i = 0; i < 200; i++) free(nodes[i]);
    }
    SCENE("lives") {
        struct node *tree = grow(3), *inner = grow(-1);
        spoil(tree);
        spoil(inner);
        free((char *)inner - 32);
        spoil((struct node *)((char *)malloc(32 + sizeof *inner) + 32));
        struct node *volatile kept = realloc(tree, sizeof *tree);
        spoil(kept);
        if (fork() == 0) return spoil(kept), 0;
        wait(NULL);
        spoil(realloc(kept, 100000));
    }
    SCENE("churn") {
        long count = ARGUMENT(0);
        struct node **nodes = calloc(count, sizeof *nodes);
        for (long i = 0; i < count; i++) nodes[i] = node_new();
        for (unsigned long i = 0, random = 1; i < 20 * count; i++) {
            struct node **chosen = &nodes[((random = random * 6364136223846793005 + 1) >> 33) % count];
            (*chosen)->rest[0]++;
            if (i % 16 == 0) free(*chosen), *chosen = node_new();
        }
        spoil(nodes[count / 2]);
    }
    SCENE("freed") {
        struct node *volatile first = malloc(sizeof *first), *volatile second = malloc(200), *volatile wall = malloc(8);
        struct node *volatile moved = realloc(second, 5000);
        free(first);
        sink = peek(first) + strlen(strcpy((char *)moved, "text"));
        spoil((struct node *)((char *)second + 64));
        /* Once the block has been handed out again, an access to it is no fault. */
        if (malloc(sizeof *first) == first) spoil(first);
        free(wall);
    }
    SCENE("pool") {
        struct node *first = pool_get();
        pool_put(first);
        sink = peek(first);
        sink = peek(pool_get());
    }
    SCENE("crash") {
        store(1, 1);
        ((void (*)(void))(long)load(1))();
    }
    SCENE("uring") {
        store(1, 1);
        long ring = syscall(SYS_io_uring_setup, 4, &(struct io_uring_params){0});
        printf("%s\n", ring >= 0 ? "ring" : "no ring");
        fflush(stdout);
        getchar();
        store(2, 2);
    }
    SCENE("waits") {
        store(1, 1);
        say("stored");
        getchar();
        store(2, 2);
        say("done");
    }
    return 0;
}
