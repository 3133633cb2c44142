// A destroyed object is written by a callback that outlived it, and the next `new` dies.
#include "bug.h"
#include <functional>
#include <memory>

struct Timer { long deadline = 0, period = 5, fired = 0, owner = 0, spare[4]; };

APART std::function<void()> arm(Timer *timer) {
    return [timer] { timer->deadline = 0x7000001; /* @culprit */ };
}

APART std::unique_ptr<Timer> make() { return std::make_unique<Timer>(); }

int main() {
    auto first = make(), second = make();
    auto callback = arm(second.get());
    first.reset();
    second.reset();
    callback();
    auto third = make(), fourth = make();
    return fourth->period;
}
