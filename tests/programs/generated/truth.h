/* Runs steps, and logs what each did to the place.
 *
 * The log is a file that every process maps, so logging takes no system call and no lock, and works in a signal
 * handler. A counter in it serves as a clock that orders the steps of all threads. tests/suite/generated/truth.rs
 * reads the log. */

enum record_kind { STEP_RAN = 1, MEMORY_BEGAN, MEMORY_ENDED };
/* A "memory" is one copy of the place. These are the ways in which one begins and ends. */
enum cause { BY_START, BY_FORK, BY_EXEC, BY_CALL, BY_MOVE, BY_EXIT };

/* `size` bytes follow it, padded to a multiple of 8. */
struct record {
    uint64_t kind, memory, begin, end, size;
    union {
        struct { uint64_t step, pid, tid, site, result, error; } ran;
        struct { uint64_t cause, parent, address; } life;
    };
};

#define LOG_SIZE (8 << 20)
static struct {
    uint64_t used, clock;
    /* What the program prints at its end. It is kept here so that the order of threads and processes does not show. */
    struct outcome { uint64_t has_run, result, error, hash; } outcomes[MAX_STEPS];
    uint8_t records[];
} *truth;

/* The number of this process's present memory: the time at which it began. */
static uint64_t memory;

static uint64_t tick(void) { return __atomic_add_fetch(&truth->clock, 1, __ATOMIC_SEQ_CST); }

static void open_truth(const char *path) {
    int file = MUST(open(path, O_RDWR | O_CREAT, 0666));
    MUST(ftruncate(file, LOG_SIZE));
    truth = (void *)MUST(mmap(NULL, LOG_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
}

static struct record *append(enum record_kind kind, const uint8_t *bytes, long size) {
    uint64_t at = __atomic_fetch_add(&truth->used, sizeof(struct record) + (size + 7) / 8 * 8, __ATOMIC_SEQ_CST);
    struct record *record = (struct record *)(truth->records + at);
    record->kind = kind;
    record->memory = memory;
    record->size = size;
    if (size) memcpy(record + 1, bytes, size);
    return record;
}

/* The new memory starts with the bytes that `parent` had at this moment, unless `parent` is 0. */
static void begin_memory(enum cause cause, uint64_t parent, uint64_t time) {
    memory = time;
    struct record *record = append(MEMORY_BEGAN, NULL, 0);
    record->life.cause = cause;
    record->life.parent = parent;
    record->life.address = (uint64_t)area + place_offset;
}

/* Logs the final bytes, against which the reader checks that no write is missing from the log. */
static void end_memory(enum cause cause) {
    if (area) append(MEMORY_ENDED, area + place_offset, place_length)->life.cause = cause;
}

/* FNV-1a. Even at -O0 it must not store for each byte: the stack may share a protected page with the place. */
static uint64_t hash_of(const uint8_t *bytes, long length) {
    register uint64_t hash = 0xcbf29ce484222325;
    for (register long i = 0; i < length; i++) hash = (hash ^ bytes[i]) * 0x100000001b3;
    return hash;
}

/* Calls `run(step, at)` from the call instruction at `site`. Each step has a site of its own, so the return address
 * in a hit's stack tells which step made the hit. */
long call_from_site(const struct step *step, uint8_t *at, operation *run, const uint8_t *site);
#define SITE_SIZE 8
#define TEXT(number) #number
#define AS_TEXT(macro) TEXT(macro)
__asm__(".pushsection .text\n"
        ".globl call_from_site\n"
        ".type call_from_site, @function\n"
        "call_from_site:\n"
        ".cfi_startproc\n"
        "    sub $8, %rsp\n"
        ".cfi_adjust_cfa_offset 8\n"
        "    jmp *%rcx\n"
        ".balign " AS_TEXT(SITE_SIZE) "\n"
        ".Lsites:\n"
        ".rept " AS_TEXT(MAX_STEPS) "\n"
        "    call *%rdx\n"
        "    jmp 1f\n"
        ".balign " AS_TEXT(SITE_SIZE) "\n"
        ".endr\n"
        "1:  add $8, %rsp\n"
        ".cfi_adjust_cfa_offset -8\n"
        "    ret\n"
        ".cfi_endproc\n"
        ".size call_from_site, . - call_from_site\n"
        ".section .data.rel.ro, \"aw\"\n"
        ".balign 8\n"
        ".globl first_site\n"
        "first_site: .quad .Lsites\n"
        ".popsection\n");
extern const uint8_t *const first_site;

static void run_step(const struct step *step) {
    long index = step - steps;
    const uint8_t *site = first_site + index * SITE_SIZE;
    uint64_t begin = tick();
    errno = 0;
    long result = call_from_site(step, area + step->offset, step->run, site);
    int error = result < 0 ? errno : 0;
    long length = step->is_unread ? 0 : step->length;
    struct record *record = append(STEP_RAN, area + step->offset, length);
    record->begin = begin;
    record->end = tick();
    record->ran.step = index;
    record->ran.pid = syscall(SYS_getpid);
    record->ran.tid = thread_id();
    record->ran.site = (uint64_t)site;
    record->ran.result = result;
    record->ran.error = error;
    struct outcome *outcome = &truth->outcomes[index];
    outcome->has_run = true;
    outcome->error = error;
    if (!step->varies) {
        outcome->result = result;
        outcome->hash = hash_of((uint8_t *)(record + 1), length);
    }
}

static const struct step *step_after(const struct step *step) { return step + 1 + step->body; }

static void run_steps(const struct step *first, const struct step *end) {
    for (const struct step *step = first; step < end; step = step_after(step)) run_step(step);
}

static void run_body(const struct step *step) { run_steps(step + 1, step_after(step)); }

static void print_outcomes(void) {
    for (int i = 0; i < step_count; i++) {
        const struct outcome *outcome = &truth->outcomes[i];
        if (outcome->has_run)
            printf("step %d: result %ld, errno %lu, bytes %016lx\n", i, outcome->result, outcome->error, outcome->hash);
        else
            printf("step %d: did not end\n", i);
    }
    fflush(stdout);
}
