#include <atomic>
#include <memory>
#include <stdexcept>

#define NOINLINE __attribute__((noinline))

namespace ns {
struct Base { int inherited; };
struct Pool : Base {
    static int live;
    int own;
    NOINLINE void grow(int by) { live += by, inherited = by; }
};
int Pool::live;
Pool pool;
template <typename T> struct Box { static T count; };
template <typename T> T Box<T>::count;
enum class Mode { Idle, Busy } mode;
std::atomic<long> ticks;
std::unique_ptr<Pool> owned;
namespace { int unnamed; }
NOINLINE int next() { static int id; return ++id; }
NOINLINE void overloaded(int) { unnamed = 1; }
NOINLINE void overloaded(double) { unnamed = 2; }
NOINLINE void thrower() { volatile int doomed = 1; throw std::runtime_error(doomed ? "" : "x"); }
}

int main() {
    ns::pool.grow(3);
    ns::Box<int>::count = 4;
    ns::Box<long>::count = 5;
    ns::mode = ns::Mode::Busy;
    ns::ticks.store(6);
    ns::owned = std::make_unique<ns::Pool>();
    ns::owned->own = 7;
    ns::owned.release();
    ns::next(), ns::overloaded(1), ns::overloaded(1.0);
    try { ns::thrower(); } catch (...) { ns::next(); }
}
