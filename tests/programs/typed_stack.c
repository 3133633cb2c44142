/* gcc -O2 leaves these locals only as DWARF expressions whose values have types. */
#include "common.h"

struct box { double width, height; float scale; } box = {2.5, -4.75, 0.5f};
volatile int sink;

__attribute__((noipa)) void measure(struct box *box, unsigned long bytes, unsigned long parts, double factor, int count) {
    double area = box->width * box->height;
    double stretched = factor / box->width - 0.25;
    double depth = -box->height;
    float half = box->scale * 3.0f;
    int rows = (int)box->height;
    double mean = box->width / count;
    unsigned long each = bytes / parts;
    unsigned long rest = bytes % parts;
    int is_wide = box->width > box->height;
    sink = 1; /* @measured */
    sink = 2;
}

int main(void) { measure(&box, 0xfffffffffffffff0, 7, 10, -2); }
