/* Empties a file and fills it again, with a call of save() in between. A run that is cut short leaves it empty.
   With a second argument it waits for SIGTERM before it fills the file. */
#include "bugs/bug.h"
#include <signal.h>

int total;

APART void count(const char *line) { total = strlen(line); }
APART void save(FILE *file, const char *line) { fputs(line, file); }

int main(int argc, char **argv) {
    char line[64];
    sigset_t ending;
    int signal;
    sigemptyset(&ending), sigaddset(&ending, SIGTERM), sigprocmask(SIG_BLOCK, &ending, NULL);
    FILE *file = fopen(argv[1], "r");
    if (!fgets(line, sizeof line, file)) return 1;
    count(line);
    file = freopen(argv[1], "w", file);
    save(file, line);
    if (argc > 2) sigwait(&ending, &signal);
    else usleep(100000);
    return fclose(file);
}
