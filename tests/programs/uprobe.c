/* Counts a uprobe at FILE OFFSET in process PID, until its input ends. */
#include "common.h"
#include <linux/perf_event.h>

int main(int argc, char **argv) {
    struct perf_event_attr attr = {.size = sizeof attr};
    FILE *type = fopen("/sys/bus/event_source/devices/uprobe/type", "r");
    if (argc < 4 || !type || fscanf(type, "%u", &attr.type) != 1) return 1;
    attr.config1 = (uintptr_t)argv[1];
    attr.config2 = atol(argv[2]);
    long count, event = syscall(SYS_perf_event_open, &attr, atoi(argv[3]), -1, -1, 0);
    gate();
    if (read(event, &count, sizeof count) != sizeof count) return 1;
    printf("%ld\n", count);
}
