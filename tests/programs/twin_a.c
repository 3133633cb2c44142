static volatile int count;
void bump_b(void);
int main(void) { count = 1, bump_b(); }
