struct pair { int first, second; } object, *pointer = &object;

/* Optimized, its parameter is in one register from start to end. */
__attribute__((noinline)) void bump(struct pair *pair) { pair->second++; }

int main(void) {
    pointer->second = 4;
    bump(pointer);
    bump(pointer);
}
