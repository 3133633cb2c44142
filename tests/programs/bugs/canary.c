/* A path runs over the stack protector's word. */
#include "bug.h"

APART void join(char *out, const char *folder, const char *file) {
    sprintf(out, "%s/%s", folder, file); /* @culprit */
}

APART int exists(const char *folder, const char *file) {
    char path[24];
    join(path, folder, file);
    return access(path, F_OK) == 0;
}

int main(void) {
    exists("/etc", "hosts");
    return exists("/usr/share/application", "defaults");
}
