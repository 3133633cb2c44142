/* Handlers and timers, for the operations that need a signal. */
#include <time.h>

static void handle(int signal, void (*handler)(int), int flags) {
    MUST(sigaction(signal, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

/* A timer that sends `signal` to the calling thread. */
static int new_timer(int signal) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = signal, ._sigev_un._tid = thread_id()};
    int timer;
    MUST(syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer));
    return timer;
}

/* Timers fire once, and their handlers set them again, so the program gets on however slow a signal is. */
static void set_timer(int timer, long microseconds) {
    int error = errno;
    syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){.it_value.tv_nsec = microseconds * 1000}, NULL);
    errno = error;
}

static void delete_timer(int timer) {
    int error = errno;
    syscall(SYS_timer_delete, timer);
    errno = error;
}
