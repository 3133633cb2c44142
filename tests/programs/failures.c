/* Ways to fail, for `why` and for what catches a crash. */
#include "common.h"
#include <fcntl.h>
#include <setjmp.h>
#include <sys/random.h>
#include <time.h>

struct entry { long key; };
struct { char name[16]; struct entry *head; } cache;
struct entry *slots[64], *unset, first = {5};
struct { int limit; unsigned is_open : 1, is_busy : 1; char notes[64]; } config;
int result;

NOINLINE void set_name(const char *name) {
    strcpy(cache.name, name); /* @overflow */
    BARRIER();
}

NOINLINE long key_of(struct entry *entry) {
    BARRIER();
    return entry->key; /* @fault */
}

NOINLINE long lookup(int bias) {
    volatile long found = bias;
    found += key_of(cache.head);
    return found;
}

NOINLINE void spoil(int slot) {
    slots[slot] = (struct entry *)0x51;
    BARRIER();
}

NOINLINE void set_limit(int limit) { config.limit = limit * 3; }
NOINLINE void set_open(void) { config.is_open = 1; }
NOINLINE void set_busy(void) { config.is_busy = 1; }
NOINLINE void serve(int round) { result += round + config.limit; }

NOINLINE void fill(char *to, int len) {
    for (int i = 0; i < len; i++) to[i] = 'x', ({ BARRIER(); });
}

NOINLINE int protected(int len) {
    char buffer[24];
    fill(buffer, len);
    return buffer[0];
}

static const char *const TOO_LONG = "AAAAAAAAAAAAAAAAAAAAA";
static sigjmp_buf escape;
static void recover(int signal) { siglongjmp(escape, signal); }
static void give_up(int number) { signal(number, SIG_DFL), raise(number); }

static void *crash(void *unused) {
    set_name(TOO_LONG);
    return (void *)lookup(3);
}

/* How many runs there have been before this one. */
static int earlier_runs(const char *path) {
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND, 0666);
    return write(fd, "x", 1) ? lseek(fd, 0, SEEK_CUR) - 1 : 0;
}

int main(int argc, char **argv) {
    cache.head = &first;
    gate();
    SCENE("crash") say("once"), crash(NULL);
    SCENE("thread") in_threads(1, crash);
    SCENE("child") {
        if (fork() == 0) crash(NULL);
        wait(NULL);
    }
    SCENE("input") {
        char line[64];
        while (fgets(line, sizeof line, stdin)) set_name(line), lookup(0);
    }
    SCENE("server") {
        char line[64];
        FILE *requests = fopen(argv[2], "r");
        while (fgets(line, sizeof line, requests)) set_name(line), lookup(0);
    }
    SCENE("random") {
        unsigned char bytes[2];
        if (getrandom(bytes, 1, 0) + read(open("/dev/urandom", O_RDONLY), bytes + 1, 1) != 2) return 1;
        spoil((bytes[0] ^ bytes[1]) % 64);
        for (int slot = 0; slot < 64; slot++) result += slots[slot] ? key_of(slots[slot]) : 0;
    }
    SCENE("once") if (earlier_runs(argv[2]) == 0) crash(NULL);
    SCENE("fickle") if (earlier_runs(argv[2]) % 2 == 0) crash(NULL);
    SCENE("hangs") {
        if (earlier_runs(argv[2]) == 0) crash(NULL);
        for (;;) pause();
    }
    SCENE("unset") result = key_of(unset);
    SCENE("twice") {
        void *volatile block = malloc(24);
        free(block), free(block);
    }
    SCENE("value") {
        set_open(), set_busy();
        for (int round = 0; round < 6; round++) set_limit(round == 3 ? -7 : round), serve(round);
    }
    SCENE("survives") {
        signal(SIGSEGV, recover);
        if (!sigsetjmp(escape, 1)) crash(NULL);
    }
    SCENE("reraises") signal(SIGSEGV, give_up), crash(NULL);
    SCENE("canary") result = protected(8) + protected(ARGUMENT(25));
}
