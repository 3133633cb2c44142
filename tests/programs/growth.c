/* Jobs of any size, to see how the cost of watching grows. */
#include "common.h"
#include <dlfcn.h>
#include <sys/mman.h>
#include <time.h>

volatile long counter, sink;
struct node { volatile long value; } nodes[2], *volatile current = nodes;

NOINLINE void note(long step) { counter = step + 1; }

/* Neighbours differ in their protection, so that the kernel cannot merge them. */
NOINLINE void map_code(long count) {
    for (long i = 0; i < count; i++) {
        int protection = PROT_READ | PROT_EXEC | (i % 2 ? PROT_WRITE : 0);
        if (mmap(NULL, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED) exit(1);
        note(i);
    }
}

static void *load(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) say(dlerror()), exit(1);
    return library;
}

/* The current folder must hold libfiller0.so, libfiller1.so and so on. */
static void load_fillers(long from, long to) {
    for (long i = from; i < to; i++) {
        char path[64];
        snprintf(path, sizeof path, "./libfiller%ld.so", i);
        load(path);
        note(i);
    }
}

/* Loads a share of the fillers before each of `paths`, and another before calling and unloading it. */
static void load_libraries(long fillers, char **paths, int count) {
    long share = fillers / (2 * count + 1), loaded = 0;
    for (int i = 0; i < count; i++, loaded += 2 * share) {
        load_fillers(loaded, loaded + share);
        void *library = load(paths[i]);
        load_fillers(loaded + share, loaded + 2 * share);
        ((void (*)(void))dlsym(library, "work"))();
        dlclose(library);
    }
    load_fillers(loaded, fillers);
}

/* Children and threads wait on this, so that all are alive at once. */
static int finish[2];

static void *note_and_wait(void *step) {
    char byte;
    note((long)step);
    return (void *)read(finish[0], &byte, 1);
}

static void fork_children(long count) {
    for (long i = 0; i < count; i++) {
        pid_t child = fork();
        if (child < 0) exit(1);
        if (child == 0) close(finish[1]), note_and_wait((void *)i), _exit(0);
    }
    close(finish[1]);
    while (wait(NULL) > 0) {}
}

static void start_threads(long count) {
    pthread_t threads[count];
    for (long i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, note_and_wait, (void *)i)) exit(1);
    close(finish[1]);
    for (long i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

/* Each bit of `path` chooses between two calls, so each path has a stack of its own. */
NOINLINE void descend(long path, int depth) {
    if (depth == 0) {
        counter++;
    } else if (path & 1) {
        descend(path >> 1, depth - 1);
        sink++;
    } else {
        descend(path >> 1, depth - 1);
        sink--;
    }
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* For the benchmark: with TIMED in the environment, writes how long the scene took to that file. */
static void write_time(double began) {
    double taken = seconds() - began;
    FILE *file = getenv("TIMED") ? fopen(getenv("TIMED"), "w") : NULL;
    if (file) fprintf(file, "%f", taken), fclose(file);
}

int main(int argc, char **argv) {
    long size = ARGUMENT(10);
    int frames = argc > 3 ? atoi(argv[3]) : 100;
    if (pipe(finish)) return 1;
    gate();
    double began = seconds();
    SCENE("mappings") map_code(size);
    SCENE("libraries") load_libraries(size, argv + 3, argc > 3 ? argc - 3 : 0);
    SCENE("children") fork_children(size);
    SCENE("threads") start_threads(size);
    SCENE("stacks") for (long path = 0; path < size; path++) descend(path, frames - 2);
    SCENE("moves") for (long i = 1; i <= size; i++) current = &nodes[i % 2];
    write_time(began);
}
