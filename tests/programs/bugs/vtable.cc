// A label runs out of one object and over the vtable pointer of the next.
#include "bug.h"
#include <algorithm>
#include <string>

struct Shape {
    virtual double area() const = 0;
    char label[8];
};
struct Square : Shape {
    double area() const override { return 4; }
};

APART void relabel(Shape &shape, const std::string &text) {
    std::copy(text.begin(), text.end(), shape.label); /* @culprit */
}

APART double measure(const Shape &shape) { return shape.area() + 1; }

int main() {
    auto squares = new Square[3];
    relabel(squares[0], "first");
    relabel(squares[1], "the second square");
    double total = 0;
    for (int i = 0; i < 3; i++) total += measure(squares[i]);
    return total;
}
