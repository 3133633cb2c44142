// Variables that are named from somewhere else than their own function.
#include <sys/mman.h>
#define NOINLINE __attribute__((noinline))

int sum;
struct slot { int value; } left = {4}, right = {6}, *chosen = &left;
unsigned char data[512];
char *shared;

NOINLINE void add(void) { sum++; }
NOINLINE void begin(void) { __asm__ volatile(""); }
NOINLINE void choose(struct slot *slot) { chosen = slot; }

NOINLINE void count(int limit) {
    for (int turn = 0; turn < limit; turn++) {
        begin();
        add();
    }
}

int main(int words, char **unused) {
    count(5 + words);
    choose(&right);
    data[300] = 0x5a;
    shared = mmap(0, 2 * 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    shared[4096] = 77;
    mprotect(shared, 2 * 4096, PROT_READ);
#ifdef __AVX2__
    __asm__ volatile("vpcmpeqd %%ymm5, %%ymm5, %%ymm5; movb $1, %0" : "=m"(data[1]) : : "xmm5");
#endif
    choose(0);
    return unused == 0;
}
