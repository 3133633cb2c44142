#include "jansson.h"
#include "sample.h"

static void edit(json_t *root, json_t *document) {
    json_t *list = json_array(), *name = json_string(word()), *value;
    const char *key;
    for (int i = 0; i < 20; i++) json_array_insert_new(list, below(i + 1), json_string(word()));
    json_array_append(list, name);
    json_string_set(name, word());
    json_array_set_new(list, below(24), json_real(2.5));
    json_array_remove(list, below(24));
    json_t *copy = json_copy(list);
    json_array_extend(copy, list);
    json_object_set_new(root, "list", copy);
    json_array_clear(list);
    json_object_set_new(root, "packed", json_pack("{s:O, s:[i,s,s#,s+,o], s:O?}", "name", name, "items", 1, word(),
                                                  "abcdef", 3, "ab", "cd", list, "document", document));
    json_t *taken = NULL;
    json_unpack(root, "{s:{s:O, s?i *}}", "packed", "name", &taken, "absent", &(int){0});
    json_decref(taken);
    json_unpack(json_object_get(root, "packed"), "{s:s !}", "name", &key);
    json_decref(name);
    json_object_set_new(root, word(), json_sprintf("%s %d", "number", below(999)));
    json_object_update(root, document);
    json_object_update_missing(root, document);
    json_object_del(root, "absent");
    json_object_del(root, "k3");
    json_object_foreach(root, key, value) printf("%s %zu\n", key, json_array_size(json_array_get(value, 50)));
}

int main(void) {
    json_object_seed(1);
    json_t *last = json_object();
    for (int round = 0; round < 20; round++) {
        json_error_t error;
        put_json(3);
        char *input = take_text(round);
        json_t *document = round & 1 ? json_loads(input, 0, &error)
                                     : json_loadb(input, strlen(input), JSON_REJECT_DUPLICATES, &error);
        free(input);
        if (!document) puts(error.text);
        json_t *root = json_object();
        edit(root, document);
        json_t *deep = json_deep_copy(root), *shallow = json_copy(root);
        json_object_update_recursive(last, deep);
        json_object_update_existing(last, shallow);
        printf("%d\n", json_equal(deep, shallow));
        json_decref(document);
        json_decref(root);
        char *out = json_dumps(last, round & 1 ? JSON_INDENT(2) | JSON_SORT_KEYS : JSON_ENSURE_ASCII);
        if (out) puts(out);
        free(out);
        json_object_clear(deep);
        json_decref(deep);
        json_decref(last);
        last = shallow;
    }
    json_decref(last);
}
