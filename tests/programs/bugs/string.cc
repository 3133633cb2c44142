// A histogram's last bucket is the data pointer of a string.
#include "bug.h"
#include <array>
#include <string>

class Report {
    std::array<size_t, 10> buckets{};
    std::string title = "response times of the last hour";

  public:
    APART void add(int percent) {
        buckets[percent / 10] = size_t(percent) << 36; /* @culprit */
    }
    APART size_t words() const {
        size_t count = 1;
        for (char letter : title) count += letter == ' ';
        return count;
    }
};

int main() {
    Report report;
    for (int percent : {12, 55, 99, 100}) report.add(percent);
    return report.words();
}
