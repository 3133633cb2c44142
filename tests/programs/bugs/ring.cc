// A ring's index wraps one step too late, and its last event lands on a unique_ptr.
#include "bug.h"
#include <memory>

struct Stats { long seen = 0; };
struct Recorder {
    long events[6];
    std::unique_ptr<Stats> stats = std::make_unique<Stats>();
    unsigned next = 0;
};

APART void record(Recorder &recorder, long event) {
    long *events = recorder.events;
    events[recorder.next] = event; /* @culprit */
    recorder.next = recorder.next > 5 ? 0 : recorder.next + 1;
}

APART void account(Recorder &recorder) { recorder.stats->seen++; }

int main() {
    auto recorder = std::make_unique<Recorder>();
    for (long event = 100; event < 120; event++) record(*recorder, event), account(*recorder);
}
