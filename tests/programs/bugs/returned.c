/* A pointer to a local outlives its call, and another call's array lies there by then. */
#include "bug.h"

struct options { char tag[8]; const char *prefix; };
const struct options *active;

APART void activate(const struct options *options) { active = options; /* @culprit */ }

APART void configure(void) {
    struct options options = {"main", "log: "};
    activate(&options);
}

APART long greet(const char *text) {
    char line[200];
    strcpy(line, text);
    return line[0] + active->prefix[0];
}

int main(void) {
    char *text = memset(calloc(200, 1), 'x', 199);
    configure();
    return greet(text);
}
