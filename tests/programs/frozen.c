/* The program of the frozen recording. It uses no library and no recent instruction, so it replays on any x86-64
 * processor. It has a signal, a child, shared memory, the cycle counter, and a loop that must be preempted. */
volatile long value;
char bytes[8];

static long call(long number, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}

static void on_signal(int signal) { value = signal; }

void restore(void);
__asm__("restore: mov $15, %eax; syscall");

void _start(void) {
    volatile long *shared = (long *)call(9, 0, 4096, 3, 0x21, -1);
    long action[4] = {(long)on_signal, 0x4000000, (long)restore};
    call(13, 10, (long)action, 0, 8, 0);
    value = call(39, 0, 0, 0, 0, 0);
    call(62, value, 10, 0, 0, 0);
    call(318, (long)bytes, sizeof bytes, 0, 0, 0);
    if (call(57, 0, 0, 0, 0, 0) == 0) {
        while (!shared[1]) call(24, 0, 0, 0, 0, 0);
        *shared = 1;
        call(60, 0, 0, 0, 0, 0);
    }
    while (!*shared) shared[1]++;
    call(61, -1, 0, 0, 0, 0);
    value = shared[1];
    value = __builtin_ia32_rdtsc() & 0xffffff;
    call(231, 7, 0, 0, 0, 0);
}
