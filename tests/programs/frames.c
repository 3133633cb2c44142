#include "common.h"
#include <ucontext.h>

volatile int mark;

/* Optimized, its first store comes before what the line table calls its body. */
NOINLINE void aligned(void) { _Alignas(64) volatile int wide = 1; wide = 2; }

NOINLINE void coroutine(void) { mark = 1; }

int main(int argc, char **argv) {
    SCENE("aligned") aligned();
    SCENE("coroutine") {
        static ucontext_t caller, callee;
        getcontext(&callee);
        callee.uc_stack = (stack_t){.ss_sp = malloc(65536), .ss_size = 65536};
        callee.uc_link = &caller;
        makecontext(&callee, coroutine, 0);
        swapcontext(&caller, &callee);
    }
    SCENE("cold") mark = 2, abort();
}
