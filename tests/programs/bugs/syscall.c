/* read() is given the size of the whole struct for its first member. */
#include "bug.h"

struct request { char header[16]; const char *body; } request = {.body = "empty"};

APART ssize_t receive(int fd, size_t len) {
    return read(fd, request.header, len); /* @culprit */
}

APART size_t body_length(void) { return strlen(request.body); }

int main(void) {
    int ends[2];
    if (pipe(ends) || write(ends[1], "GET /index.html HTTP/1.1\r\n", 26) < 0) return 1;
    receive(ends[0], sizeof request);
    return body_length();
}
