/* Makes the same documents on every run, with strings of many lengths. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char text[1 << 18];
static size_t used;

static unsigned below(unsigned limit) {
    static unsigned state = 1;
    state = state * 1103515245 + 12345;
    return (state >> 16) % limit;
}

static void put(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    used += vsnprintf(text + used, sizeof text - used, format, arguments);
    va_end(arguments);
    if (used >= sizeof text) exit(2);
}

static const char *word(void) {
    static char letters[300];
    unsigned length = 1 + below(below(12) ? 44 : 280);
    for (unsigned i = 0; i < length; i++) letters[i] = 'a' + below(26);
    letters[length] = 0;
    return letters;
}

static void put_json(int depth) {
    unsigned kind = depth > 2 ? below(2) : depth ? below(6) : 2 + below(4);
    unsigned count = depth > 2 ? 3 + below(9) : below(11);
    if (kind < 2) {
        put(kind ? "[" : "{");
        for (unsigned i = 0; i < count; i++) {
            if (i) put(", ");
            if (!kind) put("\"%s%u\": ", i % 3 ? word() : "k", i);
            put_json(depth - 1);
        }
        put(kind ? "]" : "}");
    } else if (kind == 2) {
        put(below(2) ? "%u" : "-%u.5e2", below(30000));
    } else if (kind == 3) {
        put(below(2) ? "null" : below(2) ? "true" : "false");
    } else {
        put(below(4) ? "\"%s\"" : "\"%s \\n\\t\\\"\\u00e9\\u20ac\"", word());
    }
}

static void put_xml(int depth) {
    unsigned name = below(40), width = 1 + below(below(5) ? 6 : 50);
    put("<e%0*u", width, name);
    for (unsigned i = 0, count = below(below(9) ? 4 : 24); i < count; i++)
        put(i % 2 ? " a%u='%s &amp; x'" : " a%u=\"%s\"", i, word());
    if (!below(6) && depth < 3) return put("/>");
    put(">");
    for (unsigned count = depth ? 2 + below(5) : 0; count; count--) {
        static const char *const leaves[] = {"%s &lt;&#233;\r\n", "<!--%s-->", "<![CDATA[%s]]>", " %s "};
        if (below(2)) put_xml(depth - 1);
        else put(leaves[below(4)], word());
    }
    put("</e%0*u>", width, name);
}

/* The text so far, in a block of its own. Some documents are cut short, as a broken download would be. */
static char *take_text(int round) {
    if (round % 5 == 4) text[below(used)] = 0;
    used = 0;
    return strdup(text);
}
