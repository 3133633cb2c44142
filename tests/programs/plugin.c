/* Built under several names, as a library to link against and to load. */
volatile int plugin_count = 1;
volatile long plugin_zeroed[4096];
__thread volatile int plugin_own;
static volatile int hidden;

__attribute__((constructor)) static void plugin_start(void) { plugin_count = 2; }

void WORK(void) {
    plugin_count = 3;
    plugin_own = 4;
    plugin_zeroed[4000] = ++hidden;
}
