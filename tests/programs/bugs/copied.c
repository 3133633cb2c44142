/* The damaged pointer is copied twice before it is used. */
#include "bug.h"

struct conn { char peer[12]; int port; long *counter; };
struct view { long *counter; };
struct view shown;

APART void set_peer(struct conn *conn, const char *peer, size_t len) {
    memcpy(conn->peer, peer, len); /* @culprit */
}

APART void take(struct view *view, const struct conn *conn) { view->counter = conn->counter; }
APART void publish(const struct view *view) { shown = *view; }
APART void count(void) { ++*shown.counter; }

int main(void) {
    struct conn *conn = malloc(sizeof *conn);
    struct view *view = malloc(sizeof *view);
    conn->counter = calloc(1, sizeof(long));
    for (int round = 0; round < 5; round++) {
        set_peer(conn, "backend-7.internal.test:8080", round < 4 ? 10 : 24);
        take(view, conn);
        publish(view);
        count();
    }
}
