/* A connection is freed while a timer still points to it. Who writes it afterwards? */
#include <stdlib.h>

struct conn {
    char peer[32];
    int state;
};

static struct conn *timer_target;

static struct conn *conn_open(void) {
    struct conn *conn = calloc(1, sizeof *conn);
    conn->state = 1;
    return timer_target = conn;
}

static void conn_close(struct conn *conn) {
    free(conn);
}

static void on_timer(void) {
    timer_target->state = 3;
}

int main(void) {
    conn_close(conn_open());
    on_timer();
    return 0;
}
