/* This program crashes in reply(), because on_timeout() has freed a connection that is still pending. */
#include <stdio.h>
#include <stdlib.h>

struct conn { long id; char *buffer; };
struct sample { long time, bytes; };
struct conn *pending;
struct sample *latest;

struct conn *conn_new(long id) {
    struct conn *conn = malloc(sizeof *conn);
    *conn = (struct conn){id, "hello"};
    return conn;
}

void on_timeout(struct conn *conn) { free(conn); }

void stats_add(long bytes) {
    latest = malloc(sizeof *latest);
    *latest = (struct sample){1, bytes};
}

void reply(struct conn *conn) { putchar(conn->buffer[0]); }

int main(void) {
    pending = conn_new(1);
    on_timeout(pending);
    stats_add(512);
    reply(pending);
}
