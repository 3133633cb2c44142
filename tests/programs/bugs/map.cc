// A value's buffer runs over the links of the next node of a map.
#include "bug.h"
#include <map>

struct Record { char note[16]; };

APART void annotate(Record &record, char fill, int len) {
    for (int i = 0; i < len; i++) record.note[i] = fill; /* @culprit */
}

APART int count(const std::map<int, Record> &records) {
    int all = 0;
    for (auto &entry : records) all += entry.first;
    return all;
}

int main() {
    std::map<int, Record> records;
    for (int key = 0; key < 20; key++) annotate(records[key], 'a', 16);
    annotate(records[9], 'z', 60);
    return count(records);
}
