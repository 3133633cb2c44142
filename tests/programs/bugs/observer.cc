// A deleted observer is still called, and its block is a string's by then.
#include "bug.h"
#include <string>

struct Observer {
    virtual long notify() { return 0; }
    char tag[24];
};

APART long broadcast(Observer *observer) { return observer->notify() + 1; }
APART std::string describe(const char *text) { return text; }

int main() {
    auto observer = new Observer;
    broadcast(observer);
    delete observer; /* @culprit */
    auto text = describe("as long as an observer is");
    return broadcast(observer) + text.size();
}
