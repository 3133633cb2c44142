/* Does what a tracer gets in the way of: it traces, checks for leaks, has privileges, or uses SIGTRAP. */
#include "common.h"
#include <sched.h>
#include <sys/auxv.h>
#include <sys/ptrace.h>

volatile long mark, table[1024];

#ifdef __has_feature
#if __has_feature(address_sanitizer)
#define __SANITIZE_ADDRESS__ 1
#endif
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>

static volatile int is_holding;

/* The only pointer to the block is on this thread's stack, which the checker finds through its registers. */
static void *hold_block(void *unused) {
    void *volatile block = malloc(64);
    for (is_holding = 1; block;) pause();
    return unused;
}

static void *lose_block(void *unused) {
    void *volatile block = malloc(77);
    block = NULL;
    return block ? block : unused;
}

static void check_leaks(int leaks) {
    pthread_create(&(pthread_t){0}, NULL, hold_block, NULL);
    while (!is_holding) usleep(1000);
    mark = 1;
    printf("leaks so far: %d\n", __lsan_do_recoverable_leak_check());
    fflush(stdout);
    mark = 2;
    if (leaks) in_threads(1, lose_block);
}
#endif

#ifdef DEBUGGER
static int seize(int pid) { return ptrace(PTRACE_SEIZE, pid, 0, 0); }

static void trace_children(void) {
    int status, ends[2];
    pid_t child = fork();
    if (child == 0) {
        mark = 1;
        long asked = ptrace(PTRACE_TRACEME, 0, 0, 0);
        raise(SIGUSR1);
        mark = 7;
        _exit(asked != 0);
    }
    waitpid(child, &status, 0);
    printf("stopped by %d, ", WSTOPSIG(status));
    printf("with mark %ld\n", ptrace(PTRACE_PEEKDATA, child, &mark, 0));
    ptrace(PTRACE_CONT, child, 0, 0);
    waitpid(child, &status, 0);
    printf("ended with %#x\n", status);
    if (pipe(ends)) return;
    if ((child = fork()) == 0) close(ends[1]), mark = read(ends[0], &(char){0}, 1), _exit(3);
    printf("seized: %d\n", seize(child));
    close(ends[1]);
    waitpid(child, &status, 0);
    printf("ended with %#x\n", status);
    mark = 2;
}
#else
static int seize(int pid) { return syscall(SYS_ptrace, PTRACE_SEIZE, pid, 0, 0); }
#endif

static int look_at_parent(void *unused) { return seize(getppid()) != 0; }

/* As a crash reporter does it, from a child that no tracer is to follow. */
static void report_crash(int signal) {
    static char stack[1 << 16];
    int status;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    waitpid(clone(look_at_parent, stack + sizeof stack, CLONE_UNTRACED, NULL), &status, __WALL);
    mark = 7;
    printf("the reporter ended with %#x\n", status);
    exit(signal);
}

static void show_identity(int argc, char **argv) {
    char name[16], status[4096] = "";
    prctl(PR_GET_NAME, name);
    if (!fread(status, 1, sizeof status - 1, fopen("/proc/self/status", "r"))) exit(99);
    printf("%s, from %s, is %d:%d with %.24s and %s:", name, (char *)getauxval(AT_EXECFN), geteuid(), getegid(),
           strstr(status, "CapEff"), getenv("WORD"));
    for (int i = 0; i < argc; i++) printf(" [%s]", argv[i]);
    puts("");
}

static volatile int traps;
static void count_trap(int signal) { traps += signal == SIGTRAP; }
static void write_mark(int signal) { mark = signal; }

static void *write_and_tell(void *unused) {
    sigset_t mask;
    mark++, mark++;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    printf("blocked: %d\n", sigismember(&mask, SIGTRAP));
    return unused;
}

static void use_sigtrap(void) {
    struct sigaction with_all_blocked = {.sa_handler = write_mark};
    sigfillset(&with_all_blocked.sa_mask);
    signal(SIGTRAP, count_trap);
    pthread_sigmask(SIG_BLOCK, &with_all_blocked.sa_mask, NULL);
    in_threads(1, write_and_tell);
    write_and_tell(NULL);
    pthread_sigmask(SIG_UNBLOCK, &with_all_blocked.sa_mask, NULL);
    raise(SIGTRAP);
    write_and_tell(NULL);
    sigaction(SIGUSR1, &with_all_blocked, NULL);
    raise(SIGUSR1);
    raise(SIGTRAP);
    signal(SIGTRAP, SIG_IGN);
    mark++;
    raise(SIGTRAP);
    printf("handled: %d, ignored: %d\n", traps, signal(SIGTRAP, SIG_DFL) == SIG_IGN);
}

static int end_at_once(void *unused) { return mark = 1, 0; }

int main(int argc, char **argv) {
#ifdef __SANITIZE_ADDRESS__
    SCENE("leaks") check_leaks(ARGUMENT(0));
#endif
#ifdef DEBUGGER
    SCENE("debug") trace_children();
#endif
    SCENE("crash") mark = 1, signal(SIGABRT, report_crash), abort();
    SCENE("identity") return show_identity(argc, argv), 5;
    SCENE("sigtrap") use_sigtrap();
    SCENE("late") gate(), mark = 1;
    SCENE("run") {
        int status;
        mark = 1;
        if (fork() == 0) execvp(argv[2], argv + 2), _exit(99);
        wait(&status);
        mark = 2;
        return WEXITSTATUS(status);
    }
    SCENE("become") mark = 1, execvp(argv[2], argv + 2);
    SCENE("unseen") {
        static char stack[1 << 16];
        waitpid(clone(end_at_once, stack + sizeof stack, CLONE_UNTRACED | SIGCHLD, NULL), NULL, 0);
    }
    SCENE("workers") {
        if (fork() == 0)
            for (prctl(PR_SET_PDEATHSIG, SIGKILL), prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);; wait(NULL))
                if (fork() == 0) _exit(table[0]);
        gate();
        table[500] = 1;
    }
    return 0;
}
