// Containers whose lengths are shorter than their storage.
#include <string>
#include <vector>

std::vector<int> numbers;
std::string word;
volatile int step;

__attribute__((noinline)) void look() { step = 1; }

int main() {
    numbers = {10, 20, 30, 40};
    numbers.resize(2);
    word = "ab";
    look();
    numbers.push_back(50);
    return 0;
}
