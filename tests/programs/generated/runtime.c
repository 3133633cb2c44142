/* Follows a generated plan, logs every write to the watched place, and prints the result of every step.
 *
 * Usage: runtime PLAN TRUTH. With PAUSE in the environment, the plan's pauses take real time. This file has the
 * operations that run other steps: in threads, signal handlers, calls and processes. */
#include "../common.h"

#include "plan.h"
#include "truth.h"

#include "signals.h"
#include "stores.h"
#include "syscalls.h"

#include "mappings.h"

/* A program that hangs dies of SIGALRM after this long. */
#define PATIENCE_SECONDS 60

static char **arguments;
/* The first process prints the output. */
static bool is_first_process = true;

static bool is_home(const char *name) { return strcmp(home, name) == 0; }

static void end_process(void) {
    while (wait(NULL) > 0 || errno == EINTR) {}
    if (is_first_process || !is_home("shared")) end_memory(BY_EXIT);
    if (is_first_process) print_outcomes();
    _exit(is_first_process ? step_count % 7 : 0);
}

OPERATION(exit) {
    end_process();
    return 0;
}

/* Long enough for a periodic comparison to come. */
OPERATION(pause) {
    struct timespec left = {.tv_nsec = 130000000};
    while (getenv("PAUSE") && nanosleep(&left, &left) != 0) {}
    return 0;
}

static void *run_body_in_thread(void *step) {
    run_body(step);
    return NULL;
}

OPERATION(thread) {
    pthread_t thread;
    MUST(-pthread_create(&thread, NULL, run_body_in_thread, (void *)step));
    return pthread_join(thread, NULL);
}

static const struct step *raised;

static void run_raised(int signal) { run_body(raised); }

static long raise_for(const struct step *step, int flags) {
    raised = step;
    int signal = step->value & 1 ? SIGUSR1 : SIGTRAP;
    handle(signal, run_raised, SA_NODEFER | flags);
    return syscall(SYS_tgkill, syscall(SYS_getpid), thread_id(), signal);
}

OPERATION(signal) { return raise_for(step, 0); }

/* The alternate stack is the area up to `at`, so the signal's frame is a neighbour of the place. */
OPERATION(signal_on_area) {
    MUST(sigaltstack(&(stack_t){.ss_sp = area, .ss_size = at - area}, NULL));
    long result = raise_for(step, SA_ONSTACK);
    MUST(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL));
    return result;
}

static int storm_timer, storm_signals_left;

static void continue_storm(int signal) {
    if (--storm_signals_left > 0) set_timer(storm_timer, 5 + noise[storm_signals_left]);
}

/* Signals that do nothing arrive at any instruction of the body. */
OPERATION(storm) {
    handle(SIGRTMIN + 1, continue_storm, SA_RESTART);
    storm_timer = new_timer(SIGRTMIN + 1);
    storm_signals_left = 60;
    set_timer(storm_timer, 10);
    run_body(step);
    delete_timer(storm_timer);
    return 0;
}

static int lanes_to_start;

/* One of the parts of `parallel`. It waits for the others, so that they really overlap. */
OPERATION(lane) {
    __atomic_sub_fetch(&lanes_to_start, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&lanes_to_start, __ATOMIC_SEQ_CST) > 0) sched_yield();
    run_body(step);
    return 0;
}

static void *run_step_in_thread(void *step) {
    run_step(step);
    return NULL;
}

/* Runs the body's first lane itself, and each other lane in a thread. The step's value is the number of lanes. */
OPERATION(parallel) {
    pthread_t threads[step->value];
    int started = 0;
    lanes_to_start = step->value;
    for (const struct step *lane = step_after(step + 1); lane < step_after(step); lane = step_after(lane))
        MUST(-pthread_create(&threads[started++], NULL, run_step_in_thread, (void *)lane));
    run_step(step + 1);
    while (started > 0) pthread_join(threads[--started], NULL);
    return 0;
}

static int ticker;
static const struct step *volatile next_on_tick, *end_of_ticks;

static void run_on_tick(int signal) {
    int error = errno;
    run_step(next_on_tick);
    next_on_tick = step_after(next_on_tick);
    if (next_on_tick < end_of_ticks) set_timer(ticker, 5 + next_on_tick->value % 200);
    errno = error;
}

/* Runs the body's first lane itself, while a timer's handler runs the second lane, one step at each signal. */
OPERATION(interleaved) {
    const struct step *second = step_after(step + 1);
    next_on_tick = second + 1;
    end_of_ticks = step_after(second);
    handle(SIGRTMIN + 2, run_on_tick, SA_RESTART);
    ticker = new_timer(SIGRTMIN + 2);
    set_timer(ticker, 10);
    run_body(step + 1);
    while (next_on_tick < end_of_ticks) usleep(100);
    delete_timer(ticker);
    return 0;
}

NOINLINE void with_local(const struct step *step) {
    union area local __attribute__((aligned(16)));
    area = local.u8;
    begin_memory(BY_CALL, 0, tick());
    run_body(step);
    end_memory(BY_CALL);
    area = NULL;
}

OPERATION(call) {
    with_local(step);
    return 0;
}

static long status_of(pid_t child) {
    int status;
    MUST(waitpid(child, &status, 0));
    return status;
}

/* The child runs the body. If the step's value is 1, the parent goes on meanwhile. */
OPERATION(fork) {
    uint64_t time = tick();
    pid_t child = MUST(fork());
    if (child == 0) {
        alarm(PATIENCE_SECONDS);
        is_first_process = false;
        if (area && !is_home("shared")) begin_memory(BY_FORK, memory, time);
        run_body(step);
        end_process();
    }
    return step->value == 1 ? 0 : status_of(child);
}

OPERATION(vfork) {
    pid_t child = vfork();
    if (child == 0) {
        run_body(step);
        _exit(0);
    }
    return status_of(MUST(child));
}

/* The process runs the body in a fresh image of this program, and ends there. */
OPERATION(exec) {
    char index[16];
    snprintf(index, sizeof index, "%ld", step - steps);
    if (is_first_process || !is_home("shared")) end_memory(BY_EXEC);
    return execl(arguments[0], arguments[0], arguments[1], arguments[2], index, is_first_process ? "first" : "child", NULL);
}

static void make_area(enum cause cause) {
    if (is_home("local")) return;
    if (is_home("data")) area = in_data.u8;
    if (is_home("bss")) area = in_bss.u8;
    if (is_home("heap")) area = memset(aligned_alloc(PAGE, AREA_SIZE), HEAP_BYTE, AREA_SIZE);
    if (is_home("mapping")) area = new_mapping(AREA_SIZE, MAP_PRIVATE);
    if (is_home("shared")) area = new_mapping(AREA_SIZE, MAP_SHARED);
    begin_memory(cause, 0, tick());
    behind_pointer = (union area *)area;
}

int main(int argc, char **argv) {
    bool is_after_exec = argc == 5;
    arguments = argv;
    read_plan(argv[1]);
    open_truth(argv[2]);
    if (!is_after_exec) gate();
    alarm(PATIENCE_SECONDS);
    make_area(is_after_exec ? BY_EXEC : BY_START);
    if (is_after_exec) {
        is_first_process = strcmp(argv[4], "first") == 0;
        run_body(&steps[atoi(argv[3])]);
    } else {
        run_steps(steps, steps + step_count);
    }
    end_process();
}
