/* Preloaded into tripline, moves every breakpoint to an unused address: arming then succeeds and
 * nothing fires, as on a virtual machine without debug registers. */
#include "common.h"
#include <dlfcn.h>
#include <linux/perf_event.h>
#include <stdarg.h>

long syscall(long number, ...) {
    long a[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(list, long);
    va_end(list);
    if (number == SYS_perf_event_open && ((struct perf_event_attr *)a[0])->type == PERF_TYPE_BREAKPOINT)
        ((struct perf_event_attr *)a[0])->bp_addr = 8;
    return ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
