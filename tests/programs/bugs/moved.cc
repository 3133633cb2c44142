// A unique_ptr is used after it was moved from.
#include "bug.h"
#include <memory>
#include <vector>

struct Job { char title[8]; std::unique_ptr<long> budget = std::make_unique<long>(5); };

APART void submit(std::vector<Job> &queue, Job &job) { queue.push_back(std::move(job)); }
APART long left(const Job &job) { return *job.budget; /* @culprit */ }

int main() {
    std::vector<Job> queue;
    Job job;
    submit(queue, job);
    return left(job);
}
