/* Scenes for scripts, for floods, and for servers with workers. */
#include "common.h"

struct conn {
    int fd, refs;
    char name[8];
    struct conn *next;
} second = {8, 2, "beta", NULL}, first = {7, 1, "al\033pha", &second}, *head = &first;

volatile int counter;
int secret = 0x5eec2e7;

NOINLINE int square(int n) { return n > 1 ? square(n - 1) + 2 * n - 1 : n; }
NOINLINE double half(int n) { return n / 2.0; }
NOINLINE void bump(int by) { counter += by; }
NOINLINE void usual(void) { bump(1), bump(-1); }
NOINLINE void leaky(void) { bump(1); }
NOINLINE void rogue(void) { counter = 1000; }

static void *twice(void *unused) {
    usual(), usual();
    return unused;
}

static void *leak_once(void *unused) {
    leaky();
    return unused;
}

/* Runs `bump` in a child that ends at once. */
static void worker(void) {
    if (fork() == 0) bump(1), _exit(0);
    wait(NULL);
}

int main(int argc, char **argv) {
    SCENE("calls") return square(3) + half(5) != 11.5;
    SCENE("threads") {
        in_threads(1, twice);
        for (int i = 0; i < 3; i++) in_threads(1, leak_once);
    }
    SCENE("flood") {
        for (int i = 0; i < 2000; i++) {
            usual();
            if (i == 700) rogue();
            if (i % 2) leaky();
        }
    }
    SCENE("lines") {
        gate();
        do bump(1), say("bumped"); while (getchar() != EOF);
    }
    /* A child and a grandchild wait for the gate. Then each of the three writes once. */
    SCENE("prefork") {
        int go[2], there[2];
        char byte;
        if (pipe(go) || pipe(there)) return 1;
        if (fork() == 0) {
            close(go[1]);
            int is_last = fork() == 0;
            prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
            if (is_last && write(there[1], "", 1) != 1) return 1;
            if (read(go[0], &byte, 1) == 0) bump(1);
            wait(NULL);
            return 0;
        }
        if (read(there[0], &byte, 1) != 1) return 1;
        gate();
        bump(1);
        close(go[1]);
        wait(NULL);
    }
    /* A child that is there from the start makes this many workers for each line. */
    SCENE("workers") {
        if (fork() == 0) {
            gate();
            do {
                for (long i = ARGUMENT(1); i > 0; i--) worker();
                say("made");
            } while (getchar() != EOF);
        }
        wait(NULL);
    }
    SCENE("identity") printf("%d %d %s %s\n", getuid(), getgid(), getenv("USER"), getenv("HOME")), bump(1);
    return 0;
}
