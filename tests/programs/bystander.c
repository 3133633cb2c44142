/* Keeps its own record of what its calls and signals gave, to compare a watched run with a plain one. */
#include "common.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

volatile long mark;
char bulk[1 << 20];
static int patience_ms, go_on[2], handled;
static char **own_argv;
static sigset_t blocked;

static struct timespec patience(void) { return (struct timespec){patience_ms / 1000, patience_ms % 1000 * 1000000}; }

static int impatient(int socket) {
    struct timeval limit = {patience_ms / 1000, patience_ms % 1000 * 1000};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    return socket;
}

static int silent_socket(void) {
    int ends[2];
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    return impatient(ends[0]);
}

static int full_socket(void) {
    int socket = silent_socket();
    while (send(socket, bulk, 4096, MSG_DONTWAIT) > 0) {}
    return socket;
}

static long do_epoll(void) { return epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, patience_ms); }
static long do_poll(void) { return poll(NULL, 0, patience_ms); }
static long do_recv(void) { return recv(silent_socket(), &(char){0}, 1, 0); }
static long do_sendfile(void) { return sendfile(full_socket(), open(own_argv[0], O_RDONLY), NULL, 8); }

static long do_sleep(void) {
    struct timespec time = patience();
    return nanosleep(&time, NULL);
}

static long do_sigtimedwait(void) {
    struct timespec time = patience();
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR2);
    return sigtimedwait(&wanted, NULL, &time);
}

static long do_sendmmsg(void) {
    struct mmsghdr message = {.msg_hdr = {.msg_iov = &(struct iovec){bulk, 8}, .msg_iovlen = 1}};
    return sendmmsg(full_socket(), &message, 1, 0);
}

static long do_splice(void) {
    int ends[2];
    return pipe(ends) ? -1 : splice(silent_socket(), NULL, ends[1], NULL, 8, 0);
}

/* The listener's backlog has room for one. */
static long do_connect(void) {
    struct sockaddr_un name = {AF_UNIX};
    socklen_t len = sizeof name;
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(listener, (void *)&name, sizeof(sa_family_t)) || listen(listener, 0)) return -1;
    getsockname(listener, (void *)&name, &len);
    connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&name, len);
    return connect(impatient(socket(AF_UNIX, SOCK_STREAM, 0)), (void *)&name, len);
}

static void wait_to_go_on(void) { poll(&(struct pollfd){go_on[0], POLLIN}, 1, -1); }

static void *drain_later(void *end) {
    wait_to_go_on();
    while (read((long)end, (char[4096]){0}, 4096) > 0) {}
    return NULL;
}

static long do_long_write(void) {
    int ends[2];
    if (pipe(ends) || pthread_create(&(pthread_t){0}, NULL, drain_later, (void *)(long)ends[0])) return -1;
    return write(ends[1], bulk, sizeof bulk);
}

static void *send_rest_later(void *end) {
    wait_to_go_on();
    return (void *)write((long)end, "rest", 4);
}

static long do_long_recv(void) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || write(ends[1], "half", 4) != 4) return -1;
    pthread_create(&(pthread_t){0}, NULL, send_rest_later, (void *)(long)ends[1]);
    return recv(ends[0], (char[8]){0}, 8, MSG_WAITALL);
}

#define CALL(name) {#name, do_##name}
static struct { const char *name; long (*make)(void); long result; int error; volatile int is_over; } calls[] = {
    CALL(long_write), CALL(long_recv), CALL(epoll), CALL(poll), CALL(sleep), CALL(sigtimedwait),
    CALL(recv), CALL(sendmmsg), CALL(splice), CALL(sendfile), CALL(connect),
};
enum { CALLS = sizeof calls / sizeof *calls, UNTIMED = 2 };
static pthread_t callers[CALLS];

static void *make_call(void *number) {
    long index = (long)number;
    calls[index].result = calls[index].make();
    calls[index].error = calls[index].result < 0 ? errno : 0;
    calls[index].is_over = 1;
    return NULL;
}

static void start_calls(void) {
    for (long i = 0; i < CALLS; i++) pthread_create(&callers[i], NULL, make_call, (void *)i);
}

static void finish_calls(void) {
    for (int i = UNTIMED; i < CALLS; i++) pthread_join(callers[i], NULL);
    close(go_on[1]);
    for (int i = 0; i < UNTIMED; i++) pthread_join(callers[i], NULL);
    for (int i = 0; i < CALLS; i++) printf("%s: %ld, errno %d\n", calls[i].name, calls[i].result, calls[i].error);
}

static volatile int storm_is_over;

/* Sends each caller a signal that it ignores, more often than any call times out. */
static void *storm(void *unused) {
    for (int round = 0; round < 300 && !storm_is_over; round++, usleep(patience_ms * 1000 / 8))
        for (int i = 0; i < CALLS; i++) pthread_kill(callers[i], SIGWINCH);
    storm_is_over = 1;
    return unused;
}

static void count_signal(int signal) { handled += signal == SIGUSR1; }

static int is_pending(int signal) {
    sigset_t pending;
    sigpending(&pending);
    return sigismember(&pending, signal);
}

static void use_signals(void) {
    signal(SIGUSR1, count_signal);
    for (int i = 0; i < 20; i++) mark++, raise(SIGUSR1);
    printf("handled: %d\n", handled);
    kill(getpid(), SIGCONT);
    mark++;
    printf("SIGCONT pending: %d\n", is_pending(SIGCONT));
    sigtimedwait(&blocked, NULL, &(struct timespec){0});
    mark++;
    printf("SIGCONT pending once taken: %d\n", is_pending(SIGCONT));
}

static void *read_on(void *unused) {
    int zeros = open("/dev/zero", O_RDONLY);
    while (read(zeros, &(char){0}, 1) == 1) {}
    return unused;
}

static void take_continues(void) {
    sigaddset(&blocked, SIGCONT);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    pthread_create(&(pthread_t){0}, NULL, read_on, NULL);
    int signals = signalfd(-1, &blocked, SFD_NONBLOCK), lost = 0, left = 0;
    for (int i = 0; i < 600; i++) {
        kill(getpid(), SIGCONT);
        mark++;
        lost += read(signals, &(struct signalfd_siginfo){0}, sizeof(struct signalfd_siginfo)) < 0;
        mark++;
        left += is_pending(SIGCONT);
    }
    printf("lost: %d, left: %d\n", lost, left);
}

static void control_a_job(void) {
    int ends[2], status;
    if (pipe(ends)) return;
    pid_t job = fork();
    if (job == 0) mark++, raise(SIGSTOP), mark++, _exit(read(ends[0], &(char){0}, 1) + 6);
    waitpid(job, &status, WUNTRACED);
    printf("job stopped: %#x\n", status);
    kill(job, SIGCONT);
    waitpid(job, &status, WCONTINUED);
    printf("job continued: %#x\n", status);
    printf("job told: %zd\n", write(ends[1], "", 1));
    waitpid(job, &status, 0);
    printf("job ended: %#x\n", status);
}

static void *signal_soon(void *sleeper) {
    usleep(50000);
    pthread_kill(*(pthread_t *)sleeper, SIGWINCH);
    return NULL;
}

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

static void *exec_again(void *unused) {
    mark++;
    usleep(500);
    execv(own_argv[0], own_argv);
    return unused;
}

static void *write_mark(void *unused) {
    mark++;
    return unused;
}

static void *spin(void *unused) {
    for (;;) mark++;
    return unused;
}

int main(int argc, char **argv) {
    own_argv = argv;
    patience_ms = ARGUMENT(200);
    if (pipe2(go_on, O_CLOEXEC)) return 99;
    SCENE("blocked") {
        start_calls();
        gate();
        finish_calls();
        return 0;
    }
    SCENE("execs") {
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
        for (int i = 0; i < 8; i++) pthread_create(&(pthread_t){0}, NULL, i < 7 ? idle : exec_again, NULL);
        idle(NULL);
    }
    gate();
    SCENE("busy") {
        pthread_t sender;
        sigaddset(&blocked, SIGCONT);
        sigprocmask(SIG_BLOCK, &blocked, NULL);
        start_calls();
        pthread_create(&sender, NULL, storm, NULL);
        for (int i = UNTIMED; i < CALLS; i++)
            while (!storm_is_over && !calls[i].is_over) usleep(1000);
        printf("timeouts outlasted the signals: %d\n", storm_is_over);
        storm_is_over = 1;
        pthread_join(sender, NULL);
        finish_calls();
        fflush(stdout);
        use_signals();
        fflush(stdout);
        control_a_job();
    }
    SCENE("continued") take_continues();
    SCENE("random") printf("%zd\n", getrandom(bulk, sizeof bulk, 0));
    SCENE("sandboxed") {
        struct sock_filter rules[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_restart_syscall, 0, 1),
            BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
            BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        };
        pthread_t self = pthread_self();
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules})) return 99;
        pthread_create(&(pthread_t){0}, NULL, signal_soon, &self);
        printf("slept: %ld\n", do_sleep());
    }
    SCENE("family") {
        mark = 1;
        in_threads(1, write_mark);
        if (fork() == 0) mark++, _exit(0);
        wait(NULL);
        execl(argv[0], argv[0], "late", NULL);
    }
    SCENE("late") mark = 40;
    SCENE("plugin") ((void (*)(void))dlsym(dlopen(argv[2], RTLD_NOW), "work"))();
    SCENE("spin") in_threads(4, spin);
    return 0;
}
