/* Runs the cases that tests/suite/checked/forms.rs generates, each of which has one instruction that touches memory.
 *
 * For each case it prints the signal that the case has raised, and the two bytes at the middle of `area` afterwards.
 * With an argument it also prints whether each of four debug registers has fired, which it sets on itself. */
#include "common.h"
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <setjmp.h>

#define CASE_SIZE 256
#define MIDDLE 32768
/* A branch through memory finds the address of `finish` in every word that it can read. */
#define FILLED 2048

__attribute__((section(".area"), aligned(4096))) uint8_t area[2 * MIDDLE];
volatile int current = -1;
/* The cases' results go in here, so that a replay's check of memory covers them. */
uint64_t checksum, saved_stack;
extern const uint8_t finish[], cases_end[];

void run_case(const uint8_t *code, long has_masks);
__asm__(".pushsection .cases, \"ax\"\n"
        "finish:\n"
        "    mov saved_stack(%rip), %rsp\n"
        "    pushfq\n"
        "    cld\n"
        ".irp r, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15\n"
        "    rol $7, %rax\n"
        "    add %\\r, %rax\n"
        ".endr\n"
        "    pop %rbx\n"
        "    and $0x8d5, %ebx\n"
        "    add %rbx, %rax\n"
        "    add %rax, checksum(%rip)\n"
        "    fninit\n"
        "    push $0x1f80\n"
        "    ldmxcsr (%rsp)\n"
        ".irp r, rax, r15, r14, r13, r12, rbp, rbx\n"
        "    pop %\\r\n"
        ".endr\n"
        "    ret\n"
        ".balign 256\n"
        ".incbin \"cases\"\n"
        "cases_end:\n"
        ".popsection\n"
        "run_case:\n"
        ".irp r, rbx, rbp, r12, r13, r14, r15\n"
        "    push %\\r\n"
        ".endr\n"
        "    mov %rsp, saved_stack(%rip)\n"
        /* Every mask selects all its lanes, and every index of a gather is zero. */
        ".irp n, 0, 1, 2, 3, 5, 6, 7\n"
        "    vpcmpeqd %ymm\\n, %ymm\\n, %ymm\\n\n"
        "    pcmpeqd %mm\\n, %mm\\n\n"
        ".endr\n"
        "    vpxor %xmm4, %xmm4, %xmm4\n"
        "    test %rsi, %rsi\n"
        "    jz 1f\n"
        "    kxnorq %k1, %k1, %k1\n"
        "1:  jmp *%rdi\n");

static sigjmp_buf after_case;

static void leave_case(int signal) { siglongjmp(after_case, signal); }

static int open_counter(uint8_t *byte, int type) {
    struct perf_event_attr attr = {.type = PERF_TYPE_BREAKPOINT, .size = sizeof attr, .bp_type = type,
                                   .bp_addr = (uint64_t)byte, .bp_len = 1, .exclude_kernel = 1, .exclude_hv = 1};
    int counter = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
    if (counter < 0) exit(2);
    return counter;
}

static uint64_t count_of(int counter) {
    uint64_t count;
    return read(counter, &count, sizeof count) == sizeof count ? count : 0;
}

int main(int argc, char **argv) {
    static uint8_t signal_stack[1 << 16];
    static const uint8_t *pattern[FILLED / 8];
    sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, NULL);
    for (int signal = SIGILL; signal <= SIGSEGV; signal++)
        sigaction(signal, &(struct sigaction){.sa_handler = leave_case, .sa_flags = SA_ONSTACK | SA_NODEFER}, NULL);
    for (int i = 0; i < FILLED / 8; i++) pattern[i] = finish;
    int counters[4], used = argc > 1 ? 4 : 0;
    for (int i = 0; i < used; i++)
        counters[i] = open_counter(area + MIDDLE - 1 + i % 2, i < 2 ? HW_BREAKPOINT_W : HW_BREAKPOINT_RW);
    for (volatile int index = 0; finish + (index + 1) * CASE_SIZE < cases_end; index++) {
        uint64_t before[4];
        memcpy(area + MIDDLE - FILLED / 2, pattern, FILLED);
        memcpy(area + FILLED, pattern, FILLED);
        for (int i = 0; i < used; i++) before[i] = count_of(counters[i]);
        current = index;
        int signal = sigsetjmp(after_case, 0);
        if (signal == 0) run_case(finish + (index + 1) * CASE_SIZE, __builtin_cpu_supports("avx512bw"));
        current = -1;
        for (int i = 0; i < used; i++) before[i] = count_of(counters[i]) != before[i];
        printf("%d %d %d", signal, area[MIDDLE - 1], area[MIDDLE]);
        for (int i = 0; i < used; i++) printf(" %ld", before[i]);
        putchar('\n');
    }
    return 0;
}
