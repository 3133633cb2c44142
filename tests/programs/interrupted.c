/* Blocks in system calls, disturbs them with signals, and prints what each call gave. */
#include "common.h"
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <poll.h>
#include <pty.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

enum { SIZE = 1 << 20, PIECES = 64, FIRST = 1000, MESSAGES = 4 };

volatile long mark;
static unsigned char pattern[SIZE];

/* One call on `ends[0]`. The main thread is its peer on `ends[1]`. */
struct transfer {
    const char *name;
    void (*open)(int *ends);
    long (*call)(struct transfer *);
    enum { SENDS, RECEIVES, RECEIVES_MESSAGES } role;
    int ends[2];
    pthread_t thread;
    volatile int tid, is_over;
    long result, moved;
    unsigned char data[SIZE];
};

static void open_pipe(int *ends) {
    int reading_first[2];
    if (pipe(reading_first)) exit(99);
    ends[0] = reading_first[1], ends[1] = reading_first[0];
}

static void open_stream(int *ends) { socketpair(AF_UNIX, SOCK_STREAM, 0, ends); }
static void open_datagrams(int *ends) { socketpair(AF_UNIX, SOCK_DGRAM, 0, ends); }

static void open_tcp(int *ends) {
    struct sockaddr_in name = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), room = 1 << 16;
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
    setsockopt(listener, SOL_SOCKET, SO_RCVBUF, &room, sizeof room);
    if (bind(listener, (void *)&name, sizeof name) || listen(listener, 1)) exit(99);
    getsockname(listener, (void *)&name, &(socklen_t){sizeof name});
    if (connect(ends[0], (void *)&name, sizeof name)) exit(99);
    ends[1] = accept(listener, NULL, NULL);
}

static void open_terminal(int *ends) {
    struct termios raw = {0};
    cfmakeraw(&raw);
    if (openpty(&ends[1], &ends[0], NULL, &raw, NULL)) exit(99);
}

static struct iovec *pieces(struct iovec *vector, unsigned char *bytes) {
    for (int i = 0; i < PIECES; i++) vector[i] = (struct iovec){bytes + i * (SIZE / PIECES), SIZE / PIECES};
    return vector;
}
#define PIECES_OF(bytes) pieces((struct iovec[PIECES]){0}, bytes)
#define MESSAGE_OF(bytes) &(struct msghdr){.msg_iov = PIECES_OF(bytes), .msg_iovlen = PIECES}

/* Gives -1 if the call has changed a register that the kernel leaves alone. */
static long do_write(struct transfer *t) {
#ifdef __x86_64__
    long result = SYS_write, descriptor = t->ends[0], len = SIZE;
    unsigned char *bytes = pattern;
    __asm__ volatile("syscall" : "+a"(result), "+D"(descriptor), "+S"(bytes), "+d"(len) : : "rcx", "r11", "memory");
    return descriptor == t->ends[0] && bytes == pattern && len == SIZE ? result : -1;
#else
    return write(t->ends[0], pattern, SIZE);
#endif
}

static long do_writev(struct transfer *t) { return writev(t->ends[0], PIECES_OF(pattern), PIECES); }
static long do_send(struct transfer *t) { return send(t->ends[0], pattern, SIZE, MSG_NOSIGNAL); }
static long do_sendmsg(struct transfer *t) { return sendmsg(t->ends[0], MESSAGE_OF(pattern), 0); }
static long do_recv(struct transfer *t) { return recv(t->ends[0], t->data, SIZE, MSG_WAITALL); }
static long do_recvmsg(struct transfer *t) { return recvmsg(t->ends[0], MESSAGE_OF(t->data), MSG_WAITALL); }

static long do_sendfile(struct transfer *t) {
    int file = memfd_create("pattern", 0);
    return write(file, pattern, SIZE) == SIZE ? sendfile(t->ends[0], file, &(off_t){0}, SIZE) : -1;
}

static long do_recvmmsg(struct transfer *t) {
    struct iovec buffers[MESSAGES];
    struct mmsghdr messages[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        buffers[i] = (struct iovec){t->data + i * FIRST, FIRST};
        messages[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &buffers[i], .msg_iovlen = 1}};
    }
    return recvmmsg(t->ends[0], messages, MESSAGES, 0, NULL);
}

static struct transfer transfers[] = {
    {"write to a pipe", open_pipe, do_write},
    {"write to a terminal", open_terminal, do_write},
    {"writev", open_pipe, do_writev},
    {"send", open_tcp, do_send},
    {"sendmsg", open_stream, do_sendmsg},
    {"sendfile", open_stream, do_sendfile},
    {"recv", open_tcp, do_recv, RECEIVES},
    {"recvmsg", open_stream, do_recvmsg, RECEIVES},
    {"recvmmsg", open_datagrams, do_recvmmsg, RECEIVES_MESSAGES},
};
#define EACH(t) for (struct transfer *t = transfers; t < transfers + sizeof transfers / sizeof *transfers; t++)

static void *make_call(void *transfer) {
    struct transfer *t = transfer;
    t->tid = thread_id();
    t->result = t->call(t);
    t->is_over = 1;
    return NULL;
}

/* Whether the thread sleeps, with no signal left to take. */
static int is_asleep(int tid) {
    char path[64], status[4096] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/status", tid);
    int file = open(path, O_RDONLY);
    long len = read(file, status, sizeof status - 1);
    close(file);
    return len > 0 && strstr(status, "State:\tS") && strstr(status, "SigPnd:\t0000000000000000");
}

static void await_sleep(struct transfer *t) {
    while (!t->is_over && !(t->tid && is_asleep(t->tid))) usleep(1000);
}

/* Moves up to `limit` more bytes as the peer, and returns early if the call is over. */
static void serve(struct transfer *t, long limit) {
    long total = t->role == RECEIVES_MESSAGES ? MESSAGES * FIRST : SIZE;
    long end = t->moved + limit < total ? t->moved + limit : total;
    while (t->moved < end) {
        int was_over = t->is_over;
        long len = t->role == RECEIVES_MESSAGES ? FIRST : end - t->moved;
        long moved = t->role == SENDS ? read(t->ends[1], t->data + t->moved, len) : write(t->ends[1], pattern + t->moved, len);
        if (moved > 0) t->moved += moved;
        else if (was_over) return;
        else poll(&(struct pollfd){t->ends[1], t->role == SENDS ? POLLIN : POLLOUT}, 1, 5);
    }
}

/* Sends `signal` to each call twice, each time after the call has moved some more. */
static void run_transfers(int signal) {
    for (int i = 0; i < SIZE; i++) pattern[i] = i ^ i >> 8 ^ i >> 16;
    EACH(t) {
        t->open(t->ends);
        fcntl(t->ends[1], F_SETFL, O_NONBLOCK);
        pthread_create(&t->thread, NULL, make_call, t);
    }
    for (int round = 0; round < 2; round++) EACH(t) {
        serve(t, t->role == SENDS ? 100 * FIRST : FIRST);
        await_sleep(t);
        if (!t->is_over) pthread_kill(t->thread, signal);
        await_sleep(t);
    }
    gate();
    EACH(t) {
        serve(t, SIZE);
        pthread_join(t->thread, NULL);
        long len = t->role == RECEIVES_MESSAGES ? t->result * FIRST : t->result;
        int is_whole = t->result == (t->role == RECEIVES_MESSAGES ? MESSAGES : SIZE);
        int is_right = len > 0 && memcmp(t->data, pattern, len) == 0 && (t->role != SENDS || t->moved == len);
        printf("%s: %s\n", t->name, !is_right ? "wrong" : is_whole ? "whole" : "short");
    }
}

static pthread_t main_thread;

static void *pester(void *unused) {
    for (;; usleep(2000)) pthread_kill(main_thread, SIGWINCH);
    return unused;
}

static void start_pestering(void) {
    main_thread = pthread_self();
    pthread_create(&(pthread_t){0}, NULL, pester, NULL);
}

/* Each of these calls is short for a reason of its own, and has a signal waiting at its return. */
static void be_short(void) {
    int ends[2];
    start_pestering();
    signal(SIGPIPE, SIG_IGN);
    open_pipe(ends);
    if (fork() == 0) _exit(read(ends[1], &(char){0}, 1) != 1);
    close(ends[1]);
    long written = write(ends[0], pattern, SIZE);
    printf("the reader has gone: %d\n", written > 0 && written < SIZE);
    open_stream(ends);
    if (write(ends[1], "half", 4) != 4) exit(99);
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 50000}, sizeof(struct timeval));
    printf("the time is up: %zd\n", recv(ends[0], (char[8]){0}, 8, MSG_WAITALL));
    open_stream(ends);
    if (write(ends[1], "half", 4) != 4 || close(ends[1])) exit(99);
    printf("the stream has ended: %zd\n", recv(ends[0], (char[8]){0}, 8, MSG_WAITALL));
    static char noise[16 << 20];
    printf("getrandom: %zd\n", getrandom(noise, sizeof noise, 0));
    printf("/dev/urandom: %zd\n", read(open("/dev/urandom", O_RDONLY), noise, sizeof noise));
}

static void install(struct sock_filter *rules, int count) {
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){count, rules})) exit(99);
}

/* Kills the process for the call `number`, unless its third argument is `third`. */
static void forbid(int number, unsigned third) {
    install((struct sock_filter[]){
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 32),
        BPF_JUMP(BPF_JMP | BPF_JEQ, third, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    }, 6);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

#define NAP(name, call) do { \
    double start = now(); \
    long result = call; \
    printf("%s: %ld, errno %d, early %d\n", name, result, result < 0 ? errno : 0, now() - start < 0.03); \
} while (0)

static void nap(void) {
    struct timespec time = {0, 30000000}, left;
    start_pestering();
    NAP("nanosleep", nanosleep(&time, NULL));
    NAP("nanosleep with the time left", nanosleep(&time, &left));
    NAP("poll", poll(NULL, 0, 30));
    NAP("futex", syscall(SYS_futex, &(int){0}, FUTEX_WAIT_PRIVATE, 0, &time));
    NAP("epoll_wait", epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 30));
}

/* These two start again with their whole timeout, so they would outlast a stream of signals. */
static void wait_for_io(void) {
    struct timespec time = {0, 30000000};
    unsigned long context = 0;
    start_pestering();
    syscall(SYS_io_setup, 1, &context);
    NAP("io_pgetevents", syscall(SYS_io_pgetevents, context, 1, 1, (char[32]){0}, &time, NULL));
    enum { GETEVENTS = 1, EXT_ARG = 8 };
    long ring = syscall(SYS_io_uring_setup, 1, (long[16]){0});
    long argument[3] = {0, 0, (long)&time};
    NAP("io_uring_enter", syscall(SYS_io_uring_enter, ring, 0, 1, GETEVENTS | EXT_ARG, argument, sizeof argument));
}

static void take(int signal) { (void)signal; }

int main(int argc, char **argv) {
    mark = 1;
    SCENE("ignored") run_transfers(SIGWINCH);
    SCENE("handled") signal(SIGWINCH, take), run_transfers(SIGWINCH);
    SCENE("filtered") forbid(SYS_acct, 0), run_transfers(SIGWINCH);
    SCENE("exact_length") forbid(SYS_sendto, SIZE), run_transfers(SIGWINCH);
    SCENE("short") be_short();
    SCENE("naps") forbid(SYS_restart_syscall, 0x7e57), nap();
    SCENE("io") wait_for_io();
    return 0;
}
