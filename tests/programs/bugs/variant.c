/* A union is set as a number while its tag says that it is a string. */
#include "bug.h"

struct value { int is_text; union { const char *text; double number; }; };
static struct value stack[8];
static int depth;

APART void push(struct value value) { stack[depth++] = value; }
APART struct value pop(void) { return stack[--depth]; }

APART void scale(struct value *value, double factor) {
    value->number = factor * 3; /* @culprit */
}

APART size_t width(struct value value) { return value.is_text ? strlen(value.text) + 2 : 8; }

int main(void) {
    struct value *constants = calloc(2, sizeof *constants);
    constants[1] = (struct value){1, .text = "name"};
    for (int i = 0; i < 2; i++) scale(&constants[i], 1.5);
    for (int i = 0; i < 2; i++) push(constants[i]);
    return width(pop()) + width(pop());
}
