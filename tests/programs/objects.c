/* Objects on the heap and in a pool, with bugs planted in how they are used. */
#include "common.h"
#include <setjmp.h>
#include <time.h>

/* Keeps a function whole and called, with no clone for its constant arguments. */
#if defined __clang__
#define HOOKED NOINLINE
#else
#define HOOKED __attribute__((noipa))
#endif

struct conn { long id; int fd; volatile int refs; volatile long bytes; };
struct session { struct conn *conn; char name[100]; };
struct conn *all[20000], *volatile kept;
jmp_buf escape;

HOOKED struct conn *conn_new(int fd, const char *peer) {
    if (fd < 0 || !peer) return NULL;
    struct conn *conn = malloc(sizeof *conn);
    *conn = (struct conn){.fd = fd, .refs = 1};
    return conn;
}

HOOKED void release(struct conn *conn) { conn->refs--; }
HOOKED void account(struct conn *conn, long bytes) { conn->bytes = bytes; }
HOOKED void stray(struct conn *conn) { conn->refs = 99; /* @stray */ }
HOOKED void conn_close(struct conn *conn) { free(conn); BARRIER(); }
HOOKED void overflow(struct conn *conn) { ((volatile int *)conn)[7] = ((volatile int *)conn)[7]; }
HOOKED int count_of(struct conn *conn) { return conn->refs; }
HOOKED void *untyped(void) { return kept = malloc(24); }
HOOKED struct conn *unused(void) { return kept = conn_new(1, "x"); }
HOOKED struct conn *by_tail_call(void) { return calloc(1, sizeof(struct conn)); }
HOOKED struct conn *through(struct conn *(*make)(void)) { return make(); }

static inline __attribute__((always_inline)) struct conn *inlined(void) { return kept = conn_new(1, "x"); }
struct conn *(*volatile out_of_line)(void) = inlined;

/* Each level makes one, or with `passes_on` only the innermost. The level `jumps_at` never returns. */
HOOKED struct conn *nested(int depth, int passes_on, int jumps_at) {
    if (depth == jumps_at) longjmp(escape, 1);
    struct conn *inner = depth > 0 ? nested(depth - 1, passes_on, jumps_at) : NULL;
    BARRIER();
    if (inner && passes_on) return inner;
    if (inner) account(inner, depth);
    return kept = conn_new(depth, "x");
}

HOOKED struct conn *recovering(int is_outer) {
    if (!is_outer) longjmp(escape, 1);
    if (!setjmp(escape)) kept = recovering(0);
    return kept = conn_new(1, "x");
}

/* A header lies before what it returns. */
HOOKED struct conn *inside(void) {
    char *block = malloc(64 + sizeof(struct conn));
    kept = (struct conn *)block;
    return (struct conn *)(block + 64);
}

HOOKED struct session *session_new(void) {
    struct session *session = calloc(1, sizeof *session);
    session->conn = conn_new(5, "x");
    return session;
}

HOOKED void serve(int round, struct session *session) { account(session->conn, round); BARRIER(); }

struct pool { struct conn *spare, items[8]; int used; } pool;

HOOKED struct conn *pool_get(struct pool *from) {
    struct conn *conn = from->spare ? from->spare : &from->items[from->used++];
    from->spare = (struct conn *)conn->id;
    conn->refs = 1;
    return conn;
}

HOOKED void pool_put(struct pool *into, struct conn *conn) {
    conn->refs = -7;
    conn->id = (long)into->spare;
    into->spare = conn;
}

static void *make_and_use(void *index) {
    for (int i = 0; i < 50; i++) {
        struct conn *conn = conn_new((long)index, "x");
        account(conn, thread_id());
        conn_close(conn);
    }
    return index;
}

static void *after_main(void *main_thread) {
    pthread_join((pthread_t)main_thread, NULL);
    stray(conn_new(2, "x"));
    return NULL;
}

static void make_all(long count) {
    for (long i = 0; i < count; i++) all[i] = conn_new(i, i % 2 ? "odd" : "even");
}

static void bugs(int argc, char **argv) {
    long count = ARGUMENT(3);
    SCENE("release") {
        make_all(count);
        for (long i = 0; i < count; i++) release(all[i]);
        release(all[count > 1 ? count - 2 : 0]);
        for (long i = 0; i < count; i++) conn_close(all[i]);
    }
    SCENE("chosen") {
        conn_new(-1, NULL);
        make_all(count);
        for (long i = 0; i < count; i++) stray(all[i]);
    }
    SCENE("after_free") {
        make_all(count);
        for (long i = 0; i < count; i++) release(all[i]), conn_close(all[i]); /* @close */
        stray(all[count - 1]);
        /* By now it is something else's. */
        for (long i = 0; i < count; i++) account(all[i] = i % 2 ? calloc(1, 24) : malloc(24), 5);
    }
    SCENE("reuse") {
        struct conn *conn = conn_new(1, "x");
        account(conn, 1);
        conn_close(conn);
        account(kept = malloc(sizeof *conn), 2);
        printf("%d\n", kept == conn);
    }
    SCENE("grow") {
        struct conn *conn = conn_new(1, "x");
        account(conn, 1);
        /* With a block behind it, it must move to grow. */
        kept = malloc(sizeof *conn);
        account(kept = realloc(conn, 4096), 2);
    }
    SCENE("overflow") overflow(conn_new(1, "x"));
    SCENE("read_freed") kept = conn_new(1, "x"), conn_close(kept), count_of(kept);
    SCENE("pool") {
        struct conn *first = pool_get(&pool), *second = pool_get(&pool);
        release(first), pool_put(&pool, first), stray(first);
        release(pool_get(&pool)), release(second);
    }
}

static void calls(int argc, char **argv) {
    SCENE("tail") account(by_tail_call(), 1), account(kept = calloc(1, 24), 2), account(through(by_tail_call), 3);
    SCENE("recursion") account(nested(3, ARGUMENT(0), -1), 9);
    SCENE("longjmp") {
        if (!setjmp(escape)) nested(0, 0, 0);
        account(nested(0, 0, -1), 1), account(recovering(1), 2);
    }
    SCENE("inlined") account(inlined(), 1), account(out_of_line(), 2);
    SCENE("inside") {
        struct conn *conn = inside();
        account(conn, 1), conn_close(kept);
        account((struct conn *)((char *)(kept = malloc(64 + sizeof *conn)) + 64), 2);
    }
    SCENE("untyped") kept = malloc(100), account(untyped(), 1);
    SCENE("argument") {
        struct session *sessions[] = {session_new(), session_new()};
        serve(1, sessions[0]), serve(2, sessions[0]), serve(3, sessions[1]), account(sessions[0]->conn, 4);
        conn_close(sessions[0]->conn), account(kept = malloc(24), 5), account(sessions[1]->conn, 6);
    }
    SCENE("threads") in_threads(4, make_and_use);
    SCENE("main_exits") {
        stray(conn_new(1, "x"));
        pthread_create(&(pthread_t){0}, NULL, after_main, (void *)pthread_self());
        pthread_exit(NULL);
    }
    SCENE("fork") {
        make_all(ARGUMENT(1));
        if (fork() == 0) account(all[0], 1), account(conn_new(1, "x"), 2), _exit(0);
        wait(NULL), account(all[0], 3);
    }
}

/* Leaves the time of its loop in the file `seconds`. */
static void timed(int argc, char **argv) {
    struct timespec start, end;
    long count = ARGUMENT(1);
    clock_gettime(CLOCK_MONOTONIC, &start);
    SCENE("churn") for (long i = 0; i < count; i++) conn_close(conn_new(i, "x"));
    else return;
    clock_gettime(CLOCK_MONOTONIC, &end);
    FILE *file = fopen("seconds", "w");
    fprintf(file, "%f\n", end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9);
    stray(conn_new(count, "x"));
}

int main(int argc, char **argv) {
    struct conn *early = getenv("GATE") ? conn_new(0, "x") : NULL;
    gate();
    if (early) account(early, 7);
    SCENE("forever") {
        for (long i = 0; access(argv[2], F_OK); i++) {
            struct conn *conn = conn_new(i & 0xffff, "x");
            account(conn, i), conn_close(conn);
        }
    }
    bugs(argc, argv), calls(argc, argv), timed(argc, argv);
}
