/* Runs each instruction in a file with a uprobe on it and without, and prints the number of each that then did
   something else. It ends with the count of the runs in which a uprobe fired.

   The file has one slot of 32 bytes for each instruction. A slot goes on to code that counts its fall-through,
   and then jumps to the address in the first word of the data page, which lies just before the file. */
#include "common.h"
#include <fcntl.h>
#include <linux/perf_event.h>
#include <sys/mman.h>

enum { SLOT = 32, PAGE = 4096, ROUNDS = 16, OPERAND = 256, STACK = 2048 };

/* What an instruction can read or change. The registers go by their numbers in the encoding. */
struct machine { uint64_t registers[32], flags; unsigned char data[PAGE]; } machine;
uint64_t own_stack, slot;
void run_slot(void), after_slot(void);

#if defined __x86_64__
enum { SP = 4, DATA_BASE = 3, CODE_BASE = 13, LINK = 31 };
/* Carry, parity, zero, sign and overflow. The rounds have every value of those that one condition tests. */
#define FLAGS(n) (0x202 | (n & 1) | ((n ^ n >> 3) & 1) << 2 | (n & 6) << 5 | (n & 8) << 8)
#define EACH(step) ".set n, 0; .irp r, ax,cx,dx,bx,sp,bp,si,di,8,9,10,11,12,13,14,15;" step "; .set n, n + 8; .endr;"
__asm__(".text; run_slot: .irp r, bx,bp,12,13,14,15; push %r\\r; .endr; mov %rsp, own_stack(%rip);"
        "push machine+256(%rip); popf;" EACH("mov machine+n(%rip), %r\\r") "jmp *slot(%rip);"
        "after_slot:" EACH("mov %r\\r, machine+n(%rip)") "mov own_stack(%rip), %rsp; pushf; pop machine+256(%rip);"
        ".irp r, 15,14,13,12,bp,bx; pop %r\\r; .endr; ret");
#else
enum { SP = 31, DATA_BASE = 3, CODE_BASE = 13, LINK = 30 };
#define FLAGS(n) ((uint64_t)n << 28)
#define EACH(step) ".irp r, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,30;" step " x\\r, [x17, #8 * \\r]; .endr;"
#define ADDRESS(name) "adrp x17, " #name "; add x17, x17, :lo12:" #name ";"
/* The linker gives a wrong address for a local label that the compiler looks up in the global offset table. */
__asm__(".globl after_slot; .text; run_slot: bti c; stp x29, x30, [sp, #-16]!; mov x16, sp;" ADDRESS(own_stack) "str x16, [x17];"
        ADDRESS(machine) "ldr x16, [x17, #256]; msr nzcv, x16; ldr x16, [x17, #248]; mov sp, x16;" EACH("ldr")
        ADDRESS(slot) "ldr x17, [x17]; br x17;"
        "after_slot: bti j;" ADDRESS(machine) EACH("str") "mov x16, sp; str x16, [x17, #248]; mrs x16, nzcv;"
        "str x16, [x17, #256];" ADDRESS(own_stack) "ldr x16, [x17]; mov sp, x16; ldp x29, x30, [sp], #16; ret");
#endif

static void run(unsigned char *data, unsigned char *code, int round) {
    uint64_t *words = (uint64_t *)data, back = (uint64_t)after_slot;
    for (int i = 0; i < 32; i++) machine.registers[i] = round % 4 ? 0x9e3779b97f4a7c15 * (round * 32 + i) : 0;
    machine.registers[SP] = (uint64_t)data + STACK;
    machine.registers[DATA_BASE] = (uint64_t)data + OPERAND;
    machine.registers[CODE_BASE] = slot = (uint64_t)code;
    machine.registers[LINK] = back;
    machine.flags = FLAGS(round);
    memset(data, 37 * round, PAGE);
    words[0] = words[STACK / 8] = back;
    run_slot();
    memcpy(machine.data, data, PAGE);
}

int main(int argc, char **argv) {
    struct perf_event_attr attr = {.size = sizeof attr, .config1 = (uintptr_t)argv[1]};
    FILE *type = fopen("/sys/bus/event_source/devices/uprobe/type", "r");
    if (argc < 2 || !type || fscanf(type, "%u", &attr.type) != 1) return 1;
    int file = open(argv[1], O_RDONLY);
    long size = lseek(file, 0, SEEK_END), fired = 0;
    unsigned char *data = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char *code = mmap(data + PAGE, size, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, file, 0);
    static struct machine plain[ROUNDS];
    for (attr.config2 = 0; attr.config2 < (uint64_t)size; attr.config2 += SLOT) {
        for (int round = 0; round < ROUNDS; round++) run(data, code + attr.config2, round), plain[round] = machine;
        long count = 0, differs = 0, event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
        for (int round = 0; round < ROUNDS; round++) {
            run(data, code + attr.config2, round);
            differs |= memcmp(&plain[round], &machine, sizeof machine);
        }
        if (read(event, &count, sizeof count) != sizeof count || differs) printf("%lld ", attr.config2 / SLOT);
        fired += count;
        close(event);
    }
    printf("fired %ld\n", fired);
}
