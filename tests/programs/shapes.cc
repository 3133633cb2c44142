// Members by the names that a method uses, and a vtable pointer.
#include <bitset>

int sides;
std::bitset<256> seen;
struct Shape {
    int sides = 0;
    virtual int corners() { return sides; }
    void grow(int by);
} shape;

void Shape::grow(int by) { sides += by; }

int main() {
    shape.grow(3);
    shape.grow(1);
    sides = 9;
    *(void *volatile *)&shape = nullptr;
}
