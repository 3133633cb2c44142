#include <atomic>
#include <memory>
#include <span>
#include <string>

struct Node { int weight; };
std::atomic<int> ticket;
std::string word = "abc";
int cells[3];
std::span<int> window;
std::unique_ptr<Node> node;

int main() {
    ticket = 5;
    word[1] = 'x';
    word.append(100, 'y');
    word[1] = 'z';
    window = std::span<int>(cells + 1, 2);
    cells[2] = 8;
    node.reset(new Node);
    node->weight = 3;
    _Exit(0);
}
