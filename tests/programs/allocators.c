/* Frees objects, and then has the allocator walk them or hand their memory out again. With a second argument it
   also reads the first one after its free. MIMALLOC, TCMALLOC or JEMALLOC makes it call that allocator's own functions. */
#include "common.h"
#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>

#define HOOKED __attribute__((noipa))
#define COUNT 12

struct item { volatile long words[4]; } *all[COUNT];
void *volatile kept;

HOOKED struct item *item_new(size_t size) { return kept = malloc(size), kept; }
HOOKED void stray(struct item *item) { (void)item->words[0]; }
HOOKED void use(struct item *item) { item->words[0] = item->words[1] = 99; }

/* More than glibc's cache for each thread holds. */
static void *make_and_free(void *unused) {
    for (int i = 0; i < COUNT; i++) all[i] = item_new(sizeof(struct item));
    for (int i = 0; i < COUNT - 1; i++) free(all[i]);
    return unused;
}

/* Allocates until it has been given the first object's memory, and says whether it was. */
#define UNTIL_REUSED(call) do { \
        int i = 0; \
        while (i < 5000 && (use(kept = call), kept != all[0])) i++; \
        puts(i < 5000 ? "reused" : "never given"); \
    } while (0)

#if defined MIMALLOC
#include <mimalloc.h>
static void family(int argc, char **argv) {
    SCENE("zalloc") UNTIL_REUSED(mi_zalloc(32));
    SCENE("aligned") UNTIL_REUSED(mi_malloc_aligned(32, 16));
    SCENE("heap") UNTIL_REUSED(mi_heap_mallocn(mi_heap_get_default(), 4, 8));
    SCENE("strdup") UNTIL_REUSED((void *)mi_strdup("thirty-one characters, and a 0."));
    SCENE("collect") mi_collect(1);
    SCENE("plugin") kept = dlopen(argv[2], RTLD_NOW);
}
#elif defined TCMALLOC
void *tc_new(size_t), *tc_malloc_skip_new_handler(size_t), MallocExtension_ReleaseFreeMemory(void);
static void family(int argc, char **argv) {
    SCENE("new") UNTIL_REUSED(tc_new(32));
    SCENE("unhandled") UNTIL_REUSED(tc_malloc_skip_new_handler(32));
    SCENE("collect") MallocExtension_ReleaseFreeMemory();
}
#elif defined JEMALLOC
#include <jemalloc/jemalloc.h>
static void family(int argc, char **argv) {
    SCENE("mallocx") UNTIL_REUSED(mallocx(32, MALLOCX_ZERO));
    SCENE("collect") mallctl("thread.tcache.flush", NULL, NULL, NULL, 0);
}
#elif defined __GLIBC__
static void family(int argc, char **argv) {
    SCENE("mallinfo") mallinfo2();
    SCENE("trim") malloc_trim(0);
    SCENE("mallopt") mallopt(M_TOP_PAD, 4096);
    SCENE("info") malloc_info(0, stdout);
}
#else
static void family(int argc, char **argv) {}
#endif

int main(int argc, char **argv) {
    static char buffer[BUFSIZ];
    setbuf(stdout, buffer);
    SCENE("mapped") {
        /* The allocator gives a large block back to the kernel, from which the program then takes it. */
        struct item *item = item_new(1 << 20);
        void *page = (void *)((uintptr_t)item & -4096);
        free(item);
        if (mmap(page, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == page) use(item), puts("reused");
        return 0;
    }
    SCENE("thread") in_threads(1, make_and_free);
    else make_and_free(NULL);
    if (argc > 2) stray(all[0]);
    /* These are the C library's accesses, but not its allocator's. */
    SCENE("library") kept = (void *)strtol((char *)all[0], NULL, 10);
    family(argc, argv);
}
