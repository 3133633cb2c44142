// Variables that an optimizer shrinks, splits, or lets share their bytes.
#include <stdio.h>
#define KEEP __attribute__((noinline))

static int mode = 3;
static struct { int calls; long bytes; } totals;
char label[31] __attribute__((aligned(32)));
long word;
struct span { long from, to; };
struct point { int x, y; };

KEEP void store(int *where, int value) { *(volatile int *)where = value; }
KEEP void account(int bytes) { mode = 70; totals.calls += 1; totals.bytes += bytes; }
KEEP void show(void) { printf("%d %d %ld\n", mode, totals.calls, totals.bytes); }
KEEP void measure(struct span span, struct point point) { word += span.to - span.from + point.x * point.y; }

KEEP void blocks(void) {
    { int before; store(&before, 1); }
    { int middle; store(&middle, 2); store(&middle, 3); }
    { int after; store(&after, 4); }
}

KEEP void guarded(int count) {
    if (count > 9) return;
    int late;
    store(&late, 5);
    store(&late, 6);
}

static inline void count_down(volatile int *left) {
    while (*left > 0) --*left;
}

int main(int argc, char **argv) {
    show();
    account(argc * 11);
    show();
    blocks();
    guarded(argc);
    for (int i = 0; i < argc * 3; i++) measure((struct span){argc, i}, (struct point){-i, argc});
    volatile int left = 4;
    count_down(&left);
    puts(label);
}
