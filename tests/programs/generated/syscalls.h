/* The operations in which the kernel writes. Each makes and closes the descriptors that it needs. */
#include <linux/futex.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

static long closing(int descriptor, long result) {
    int error = errno;
    close(descriptor);
    errno = error;
    return result;
}

/* The reading end of a pipe that holds the step's bytes, and then ends. */
static int filled_pipe(const struct step *step) {
    int ends[2];
    MUST(pipe(ends));
    closing(ends[1], MUST(write(ends[1], source_of(step), step->length)));
    return ends[0];
}

OPERATION(read) {
    int input = filled_pipe(step);
    return closing(input, read(input, at, step->length));
}

/* The buffer is longer than what there is to read. */
OPERATION(read_short) {
    int input = filled_pipe(step);
    return closing(input, read(input, at, step->length + 200));
}

OPERATION(read_nothing) {
    int input = MUST(open("/dev/null", O_RDONLY));
    return closing(input, read(input, at, 200));
}

OPERATION(readv) {
    int input = filled_pipe(step);
    long half = step->length / 2;
    uint8_t *second = at + half;
    return closing(input, readv(input, (struct iovec[]){{second, step->length - half}, {at, half}}, 2));
}

OPERATION(pread) {
    int file = MUST(memfd_create("input", 0));
    MUST(write(file, source_of(step), step->length));
    return closing(file, pread(file, at, step->length, 0));
}

OPERATION(recvmsg) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    MUST(write(ends[1], source_of(step), step->length));
    struct msghdr message = {.msg_iov = &(struct iovec){at, step->length}, .msg_iovlen = 1};
    return closing(ends[0], closing(ends[1], recvmsg(ends[0], &message, 0)));
}

OPERATION(process_vm_readv) {
    struct iovec to = {at, step->length}, from = {(void *)source_of(step), step->length};
    return process_vm_readv(thread_id(), &to, 1, &from, 1, 0);
}

OPERATION(process_vm_writev) {
    struct iovec to = {at, step->length}, from = {(void *)source_of(step), step->length};
    return process_vm_writev(thread_id(), &from, 1, &to, 1, 0);
}

OPERATION(proc_mem) {
    int file = MUST(open("/proc/thread-self/mem", O_RDWR));
    return closing(file, pwrite(file, source_of(step), step->length, (off_t)at));
}

/* Where the file system has no O_DIRECT, this is a plain read. */
OPERATION(read_direct) {
    int file = MUST(open("/proc/self/exe", O_RDONLY));
    fcntl(file, F_SETFL, O_DIRECT);
    return closing(file, pread(file, at, step->length, PAGE));
}

OPERATION(pipe) {
    long result = syscall(SYS_pipe2, at, 0);
    int ends[2];
    memcpy(ends, at, sizeof ends);
    return result < 0 ? result : closing(ends[0], closing(ends[1], result));
}

OPERATION(ioctl) {
    int input = filled_pipe(step);
    return closing(input, ioctl(input, FIONREAD, at));
}

OPERATION(epoll_wait) {
    int input = filled_pipe(step), poller = MUST(epoll_create1(0));
    MUST(epoll_ctl(poller, EPOLL_CTL_ADD, input, &(struct epoll_event){EPOLLIN, {.u64 = step->value}}));
    return closing(input, closing(poller, epoll_wait(poller, (void *)at, 1, -1)));
}

OPERATION(wait4) {
    pid_t child = MUST(fork());
    if (child == 0) _exit(step->value % 100);
    long result = syscall(SYS_wait4, child, at, 0, NULL);
    return result == child ? 0 : result;
}

OPERATION(get_name) { return prctl(PR_GET_NAME, at); }
OPERATION(getrandom) { return syscall(SYS_getrandom, at, step->length, 0); }
OPERATION(clock_gettime) { return syscall(SYS_clock_gettime, CLOCK_MONOTONIC, at); }

struct feeding {
    const struct step *step;
    int output;
};

static void *feed_later(void *argument) {
    const struct feeding *feeding = argument;
    usleep(2000);
    MUST(write(feeding->output, source_of(feeding->step), feeding->step->length));
    return NULL;
}

/* The read sleeps until another thread has written to the pipe. */
OPERATION(read_blocking) {
    int ends[2];
    MUST(pipe(ends));
    pthread_t feeder;
    struct feeding feeding = {step, ends[1]};
    MUST(-pthread_create(&feeder, NULL, feed_later, &feeding));
    long result = read(ends[0], at, step->length);
    pthread_join(feeder, NULL);
    return closing(ends[0], closing(ends[1], result));
}

static int interrupter, interruptions;
static struct feeding fed_by_handler;

static void interrupt(int signal) {
    if (++interruptions == 2 && fed_by_handler.step)
        MUST(write(fed_by_handler.output, source_of(fed_by_handler.step), fed_by_handler.step->length));
    set_timer(interrupter, 1000);
}

/* Signals keep coming until `stop_interrupting`, so one of them is sure to find the call asleep. */
static void start_interrupting(int flags, struct feeding feeding) {
    interruptions = 0;
    fed_by_handler = feeding;
    handle(SIGRTMIN, interrupt, flags);
    interrupter = new_timer(SIGRTMIN);
    set_timer(interrupter, 1000);
}

static long stop_interrupting(long result) {
    delete_timer(interrupter);
    return result;
}

OPERATION(read_interrupted) {
    int ends[2];
    MUST(pipe(ends));
    start_interrupting(0, (struct feeding){0});
    return closing(ends[0], closing(ends[1], stop_interrupting(read(ends[0], at, 200))));
}

OPERATION(read_restarted) {
    int ends[2];
    MUST(pipe(ends));
    start_interrupting(SA_RESTART, (struct feeding){step, ends[1]});
    return closing(ends[0], closing(ends[1], stop_interrupting(read(ends[0], at, step->length))));
}

/* The call writes the time that remains, and then fails with EINTR. */
OPERATION(sleep_interrupted) {
    start_interrupting(0, (struct feeding){0});
    return stop_interrupting(syscall(SYS_nanosleep, &(struct timespec){.tv_sec = 1000}, at));
}

OPERATION(futex_wake_op) {
    uint32_t other = 0;
    int addition = FUTEX_OP(FUTEX_OP_ADD, (1 + step->value % 100), FUTEX_OP_CMP_EQ, 0);
    return syscall(SYS_futex, &other, FUTEX_WAKE_OP_PRIVATE, 1, 1, at, addition);
}

/* The word must be 0. The kernel puts the thread's id there. */
OPERATION(futex_lock_pi) { return syscall(SYS_futex, at, FUTEX_LOCK_PI_PRIVATE, 0, NULL); }
OPERATION(futex_unlock_pi) { return syscall(SYS_futex, at, FUTEX_UNLOCK_PI_PRIVATE); }

static pthread_mutex_t *new_mutex(uint8_t *at, int protocol, int robustness) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, protocol);
    pthread_mutexattr_setrobust(&attributes, robustness);
    MUST(-pthread_mutex_init((pthread_mutex_t *)at, &attributes));
    return (pthread_mutex_t *)at;
}

static void *lock_and_unlock(void *mutex) { return (void *)(long)(pthread_mutex_lock(mutex) ?: pthread_mutex_unlock(mutex)); }

/* Hands a priority-inheriting mutex beside the place to a thread that waits for it. */
OPERATION(pi_mutex) {
    pthread_mutex_t *mutex = new_mutex(at, PTHREAD_PRIO_INHERIT, PTHREAD_MUTEX_STALLED);
    pthread_t waiter;
    void *waiters_error;
    MUST(-pthread_mutex_lock(mutex));
    MUST(-pthread_create(&waiter, NULL, lock_and_unlock, mutex));
    while (!(*(volatile uint32_t *)at & FUTEX_WAITERS)) usleep(200);
    int error = pthread_mutex_unlock(mutex);
    pthread_join(waiter, &waiters_error);
    return error ?: (long)waiters_error;
}

static void *lock_and_die(void *mutex) { return (void *)(long)pthread_mutex_lock(mutex); }

/* The kernel marks a robust mutex beside the place when its owner ends, so the result is EOWNERDEAD. */
OPERATION(robust_mutex) {
    pthread_mutex_t *mutex = new_mutex(at, step->value & 1 ? PTHREAD_PRIO_INHERIT : PTHREAD_PRIO_NONE, PTHREAD_MUTEX_ROBUST);
    pthread_t owner;
    MUST(-pthread_create(&owner, NULL, lock_and_die, mutex));
    pthread_join(owner, NULL);
    int error = pthread_mutex_trylock(mutex);
    pthread_mutex_consistent(mutex);
    pthread_mutex_unlock(mutex);
    return error;
}
