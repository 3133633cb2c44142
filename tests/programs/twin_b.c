static volatile long count;
void bump_b(void) { count = 2; }
