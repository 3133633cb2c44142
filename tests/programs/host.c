#include "common.h"
#include <dlfcn.h>

/* Loads each library in turn, calls its function, and unloads it. */
int main(int argc, char **argv) {
#ifdef LINKED
    extern volatile int plugin_count;
    extern void work(void);
    work();
    plugin_count = 9;
#endif
    for (int i = 1; i + 1 < argc; i += 2) {
        void *library = dlopen(argv[i], RTLD_NOW);
        if (!library) return say(dlerror()), 1;
        gate();
        ((void (*)(void))dlsym(library, argv[i + 1]))();
        dlclose(library);
    }
}
