// A fill is given a count of bytes for one of elements, and clears a shared_ptr that is then copied.
#include "bug.h"
#include <algorithm>
#include <memory>

struct Config { int retries = 3; };
struct Worker {
    short history[8];
    std::shared_ptr<Config> config = std::make_shared<Config>();
};

APART void reset(Worker &worker, size_t count) {
    std::fill_n(+worker.history, count, 0); /* @culprit */
}

APART int retries(std::shared_ptr<Config> config) { return config->retries; }

int main() {
    auto worker = new Worker;
    reset(*worker, sizeof worker->history);
    return retries(worker->config);
}
