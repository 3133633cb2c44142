/* Stores each 64-bit pattern from the command line into one variable of every scalar type. */
#include "common.h"

#define EACH(do) do(int8_t, i8) do(uint8_t, u8) do(int16_t, i16) do(uint16_t, u16) do(int32_t, i32) \
    do(uint32_t, u32) do(int64_t, i64) do(uint64_t, u64) do(float, f32) do(double, f64) \
    do(_Bool, flag) do(enum level, level) do(char *, pointer)
#define DEFINE(type, name) type volatile v_##name;
#define STORE(type, name) { type value; memcpy(&value, &bits, sizeof value); v_##name = value; }

enum level { LOW = -1, MIDDLE, HIGH };
EACH(DEFINE)
volatile int other = 3;

int main(int argc, char **argv) {
    /* The pause after the first round lets tripline tell the kernel about each store. */
    for (int i = 1; i < argc; i++) {
        uint64_t bits = strtoull(argv[i], NULL, 10);
        other = bits >> 3;
        EACH(STORE)
        if (i == 1) usleep(30000);
    }
}
