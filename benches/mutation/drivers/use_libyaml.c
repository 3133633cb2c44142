#include "sample.h"
#include "yaml.h"

static int write_out(void *unused, unsigned char *bytes, size_t size) {
    put("%.*s", (int)size, bytes);
    return 1;
}

/* Rewrites the input into `text`, as whole documents or event by event. */
static void rewrite(const char *input, int as_documents, int canonical) {
    yaml_parser_t parser;
    yaml_emitter_t emitter;
    yaml_parser_initialize(&parser);
    yaml_emitter_initialize(&emitter);
    yaml_parser_set_input_string(&parser, (const unsigned char *)input, strlen(input));
    yaml_emitter_set_output(&emitter, write_out, NULL);
    yaml_emitter_set_canonical(&emitter, canonical);
    for (int more = 1; more;) {
        yaml_document_t document;
        yaml_event_t event;
        if (as_documents) {
            if (!yaml_parser_load(&parser, &document)) break;
            more = yaml_document_get_root_node(&document) != NULL;
            more &= yaml_emitter_dump(&emitter, &document);
        } else {
            if (!yaml_parser_parse(&parser, &event)) break;
            more = event.type != YAML_STREAM_END_EVENT;
            more &= yaml_emitter_emit(&emitter, &event);
        }
    }
    yaml_parser_delete(&parser);
    yaml_emitter_delete(&emitter);
}

static void build(void) {
    yaml_document_t document;
    yaml_tag_directive_t tags[] = {{(yaml_char_t *)"!e!", (yaml_char_t *)"tag:example:"}};
    yaml_document_initialize(&document, &(yaml_version_directive_t){1, 1}, tags, tags + 1, 0, 0);
    int map = yaml_document_add_mapping(&document, NULL, 0), list = yaml_document_add_sequence(&document, NULL, 0);
    for (int i = 0; i < 20; i++) {
        int item = yaml_document_add_scalar(&document, NULL, (yaml_char_t *)word(), -1, 0);
        yaml_document_append_sequence_item(&document, list, item);
        yaml_document_append_mapping_pair(&document, map, item, list);
    }
    yaml_document_delete(&document);
}

int main(void) {
    for (int round = 0; round < 15; round++) {
        put("%%YAML 1.1\n%%TAG !e! tag:example:\n---\nbase: &base !e!thing\n  name: %s # note\n", word());
        put("  text: |\n    %s\n\n    more\n  folded: >-\n    one\n    two\nagain: *base\nlist:\n", word());
        for (int i = 0; i < 20; i++) put(i % 3 ? "- &a%d '%s'\n" : "- ? k%d\n  : !!str %s\n", i, word());
        for (int i = 0; i < 20; i++) put("%*sdeep:\n", i, "");
        put("data: ");
        put_json(3);
        put("\n...\n");
        for (int pass = 0; pass < 2; pass++) {
            char *input = take_text(pass ? 0 : round);
            rewrite(input, (round + pass) & 1, round % 4 == 3);
            free(input);
        }
        puts(text);
        used = 0;
        build();
    }
}
