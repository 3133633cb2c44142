/* Every request takes a reference to its session, and should give it back. One path forgets to. */
#include <stdio.h>

struct session {
    char user[16];
    int refs;
};

struct session sessions[3] = {{"first", 1}, {"second", 1}, {"third", 1}};

static void hold(struct session *session) { session->refs++; }
static void drop(struct session *session) { session->refs--; }

static void serve_page(struct session *session) {
    hold(session);
    drop(session);
}

static void serve_upload(struct session *session, int size) {
    hold(session);
    if (size > 90) return;
    drop(session);
}

int main(void) {
    for (int request = 0; request < 100; request++) {
        serve_page(&sessions[request % 3]);
        serve_upload(&sessions[request % 2], request);
    }
    printf("%d %d %d\n", sessions[0].refs, sessions[1].refs, sessions[2].refs);
    return 0;
}
