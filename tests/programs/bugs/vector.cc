// A reference into a vector is written after the vector has moved, and its block is a list's node by then.
#include "bug.h"
#include <list>
#include <vector>

APART void bump(long &slot) {
    slot = 77; /* @culprit */
}

APART long total(const std::list<long> &items) {
    long sum = 0;
    for (long item : items) sum += item;
    return sum;
}

int main() {
    std::vector<long> counts{1, 2, 3};
    long &first = counts[0];
    counts.push_back(4);
    std::list<long> items{5, 6, 7};
    bump(first);
    return total(items);
}
