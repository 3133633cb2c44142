#include "cJSON.h"
#include "cJSON_Utils.h"
#include "sample.h"

static void show(cJSON *value, int round) {
    char *out = round % 3 ? cJSON_PrintBuffered(value, 16, round & 1) : cJSON_Print(value);
    if (out) puts(out);
    cJSON_free(out);
}

static void edit(cJSON *root, cJSON *document) {
    static const int numbers[] = {1, 2, 3, 4};
    static const char *const names[] = {"one", "two", "three"};
    cJSON *list = cJSON_AddArrayToObject(root, "list");
    for (int i = 0; i < 6; i++) cJSON_InsertItemInArray(list, below(8), cJSON_CreateString(word()));
    cJSON_SetValuestring(cJSON_GetArrayItem(list, 0), word());
    cJSON_ReplaceItemInArray(list, below(6), cJSON_CreateIntArray(numbers, below(5)));
    cJSON_DeleteItemFromArray(list, below(9));
    cJSON_AddItemToArray(list, cJSON_CreateStringArray(names, 3));
    cJSON_AddRawToObject(root, word(), "[1]");
    cJSON_AddNumberToObject(root, "n", 1.5);
    cJSON_ReplaceItemInObject(root, "n", cJSON_CreateString(word()));
    cJSON_AddItemToObject(root, "moved", cJSON_DetachItemFromObject(root, "n"));
    cJSON_AddItemToObjectCS(root, "copy", cJSON_Duplicate(document, 1));
    cJSON_DeleteItemFromObject(root, "absent");
    cJSON_DeleteItemFromObjectCaseSensitive(root, "absent");
    cJSON *absent = cJSONUtils_GetPointer(root, "/list/40/x");
    printf("%d %d %d\n", cJSON_IsString(absent), cJSON_IsNumber(absent), cJSON_GetArraySize(absent));
    char *path = cJSONUtils_FindPointerFromObjectTo(root, cJSON_GetArrayItem(list, 2));
    cJSON_free(path);
}

int main(void) {
    cJSON *last = cJSON_CreateObject();
    for (int round = 0; round < 30; round++) {
        put_json(3);
        char *input = take_text(round);
        if (round & 1) cJSON_Minify(input);
        cJSON *document = cJSON_Parse(input), *root = cJSON_CreateObject(), *view = cJSON_CreateArray();
        free(input);
        edit(root, document);
        cJSON_AddItemReferenceToArray(view, document);
        show(view, round);
        cJSON_Delete(view);
        cJSON *patches = cJSONUtils_GeneratePatches(last, root), *merge = cJSONUtils_GenerateMergePatch(last, root);
        cJSON *merged = cJSONUtils_MergePatch(cJSON_Duplicate(last, 1), merge);
        cJSONUtils_ApplyPatches(last, patches);
        cJSON *more = cJSON_Parse("[{\"op\":\"copy\",\"from\":\"/list/0\",\"path\":\"/a~1b\"},"
                                  "{\"op\":\"move\",\"from\":\"/moved\",\"path\":\"/list/-\"},"
                                  "{\"op\":\"test\",\"path\":\"/list\",\"value\":[]}]");
        cJSONUtils_ApplyPatches(last, more);
        printf("%d\n", cJSON_Compare(merged, root, 1));
        show(last, round);
        cJSON *all[] = {more, merged, merge, patches, document, last};
        for (int i = 0; i < 6; i++) cJSON_Delete(all[i]);
        last = root;
    }
    cJSON_Delete(last);
}
