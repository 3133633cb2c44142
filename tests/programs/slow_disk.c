/* Preloaded into tripline, makes its first large write take a second, as a busy disk does. */
#include "common.h"

ssize_t write(int fd, const void *bytes, size_t len) {
    static int stalled;
    if (len > 16 << 10 && !stalled++) sleep(1);
    return syscall(SYS_write, fd, bytes, len);
}
