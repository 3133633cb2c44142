/* read() is given more than its buffer holds, and runs into the next block. */
#include "bug.h"

struct request { const char *body; };

APART ssize_t receive(int fd, char *buffer, size_t len) {
    return read(fd, buffer, len); /* @culprit */
}

APART size_t body_length(const struct request *request) { return strlen(request->body); }

int main(void) {
    int ends[2];
    char *header = malloc(24);
    struct request *request = malloc(sizeof *request);
    request->body = "empty";
    if (pipe(ends) || write(ends[1], "GET /a/rather/long/path/index.html HTTP/1.1\r\n", 45) < 0) return 1;
    receive(ends[0], header, 64);
    return body_length(request);
}
