/* Each program here has one planted bug. The comment "@culprit" is on the line that `why` should name. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* As if it were in another file, so that the optimizer cannot see the bug and remove it. */
#ifdef __clang__
#define APART __attribute__((noinline, weak))
#else
#define APART __attribute__((noipa))
#endif
