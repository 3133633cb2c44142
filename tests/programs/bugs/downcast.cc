// A cast to the wrong subclass sets a number where the real one has a pointer.
#include "bug.h"
#include <vector>

struct Node { virtual ~Node() {} virtual long value() const = 0; };
struct Literal : Node {
    long number = 3;
    long value() const override { return number; }
};
struct Negation : Node {
    Node *operand = new Literal;
    long value() const override { return -operand->value(); }
};

APART void fold(Node *node, long result) {
    static_cast<Literal *>(node)->number = result; /* @culprit */
}

APART long total(const std::vector<Node *> &nodes) {
    long sum = 0;
    for (auto node : nodes) sum += node->value();
    return sum;
}

int main() {
    std::vector<Node *> nodes{new Literal, new Negation, new Literal};
    for (auto node : nodes) fold(node, 42);
    return total(nodes);
}
