/* Ends a correct program at its COUNT-th basic block. With a COUNT of 0 it prints how many blocks ran. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static unsigned long blocks;

void __sanitizer_cov_trace_pc(void) {
    if (++blocks == COUNT) END;
}

__attribute__((destructor)) static void report(void) { fprintf(stderr, "%lu\n", blocks); }
