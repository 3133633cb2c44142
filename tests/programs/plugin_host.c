// Opens each library in its arguments in turn, and calls its `step` three times in this thread and twice in
// another. `apart:PATH` gets a namespace of its own, and `!COMMAND` is run by the shell.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static void (*step)(void);

static void *twice(void *unused) {
    step(), step();
    return unused;
}

int main(int count, char **words) {
    for (int i = 1; i < count; i++) {
        if (words[i][0] == '!') {
            if (system(words[i] + 1) != 0) return 1;
            continue;
        }
        int is_apart = strncmp(words[i], "apart:", 6) == 0;
        void *library = is_apart ? dlmopen(LM_ID_NEWLM, words[i] + 6, RTLD_NOW) : dlopen(words[i], RTLD_NOW);
        if (!library) return 2;
        step = dlsym(library, "step");
        step(), twice(NULL);
        pthread_t other;
        pthread_create(&other, NULL, twice, NULL);
        pthread_join(other, NULL);
        dlclose(library);
    }
}
