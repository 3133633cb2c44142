/* The plan that the runtime follows, and the memory that it works on.
 *
 * A plan is a text file. Its first line is `HOME OFFSET LENGTH`: where the area lies, and which bytes of the area are
 * the watched place. Each further line is a step, `OPERATION OFFSET LENGTH VALUE BODY FLAGS`. BODY is the number of
 * following lines that the step runs in its own way, such as in a thread or in a signal handler. */
#include <fcntl.h>
#include <stdbool.h>
#include <sys/mman.h>

#define PAGE 4096
#define AREA_SIZE (12 * PAGE)
#define MAX_STEPS 2048
/* The bytes on each side of the place whose values are the same in every run. */
#define MARGIN 64
#define DATA_BYTE 0x5a
#define HEAP_BYTE 0x11

/* The place is an element or a slice of one of these members. The rest of the area is its neighbours. */
union area {
    uint8_t u8[AREA_SIZE];
    uint16_t u16[AREA_SIZE / 2];
    uint32_t u32[AREA_SIZE / 4];
    uint64_t u64[AREA_SIZE / 8];
};

union area in_data __attribute__((aligned(PAGE))) = {.u8 = {[0 ... AREA_SIZE - 1] = DATA_BYTE}};
union area in_bss __attribute__((aligned(PAGE)));
union area *volatile behind_pointer;

struct step;
/* Carries out `step` on the bytes at `at`. The result is negative only if errno tells of a failure. */
typedef long operation(const struct step *step, uint8_t *at);

struct step {
    operation *run;
    long offset, length;
    uint64_t value;
    int body;
    /* Flag `v`: the result and the bytes differ from run to run, so they are logged but not printed. */
    bool varies;
    /* Flag `u`: the bytes are not read afterwards, because reading would bring a discarded page back. */
    bool is_unread;
};

static struct step steps[MAX_STEPS];
static int step_count;
static char home[16];
static long place_offset, place_length;
/* The area of this moment. It is null between the calls that have it as a local. */
static uint8_t *area;
/* What copies and reads take their bytes from. None of them is zero. */
static uint8_t noise[AREA_SIZE + 256];

static const uint8_t *source_of(const struct step *step) { return noise + step->value % 256; }

/* For what the runtime itself needs, as opposed to what a step tries. */
static long must(long result, const char *what) {
    if (result < 0) {
        perror(what);
        _exit(99);
    }
    return result;
}
#define MUST(call) must((long)(call), #call)

/* Operations enter themselves in a table, which the linker gathers. */
struct named_operation {
    const char *name;
    operation *run;
};
extern const struct named_operation __start_operations[], __stop_operations[];

#define OPERATION(name)                                                                                       \
    operation op_##name;                                                                                      \
    static const struct named_operation entry_##name __attribute__((used, section("operations"))) = {#name, op_##name}; \
    NOINLINE long op_##name(const struct step *step, uint8_t *at)

static operation *operation_named(const char *name) {
    for (const struct named_operation *entry = __start_operations; entry < __stop_operations; entry++)
        if (strcmp(entry->name, name) == 0) return entry->run;
    fprintf(stderr, "no operation is called %s\n", name);
    _exit(99);
}

static void read_plan(const char *path) {
    FILE *file = fopen(path, "r");
    MUST(file && fscanf(file, "%15s %ld %ld", home, &place_offset, &place_length) == 3 ? 0 : -1);
    char name[32], flags[4];
    for (struct step *step = steps; step_count < MAX_STEPS; step++, step_count++) {
        if (fscanf(file, "%31s %ld %ld %lx %d %3s", name, &step->offset, &step->length, &step->value, &step->body, flags) != 6)
            break;
        step->run = operation_named(name);
        step->varies = strchr(flags, 'v');
        step->is_unread = strchr(flags, 'u');
    }
    fclose(file);
    uint32_t state = 1;
    for (size_t i = 0; i < sizeof noise; i++) {
        state = state * 1103515245 + 12345;
        noise[i] = 1 + (state >> 16) % 255;
    }
}
