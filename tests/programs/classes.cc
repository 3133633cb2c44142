#include <atomic>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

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
int referred;
int &reference = referred;
std::vector<short> row(4);
std::string title = "abc";
struct Seeded { int seed; Seeded() : seed(reference) {} };
thread_local Seeded seeded;
_Complex float wave;
int (*callback)(const char *, long);
struct Diamond : virtual Base { int own; } diamond;
struct Side : virtual Base { long other; };
struct Joined : Side, Diamond { long last; } joined;
Diamond *side_of_joined = &joined;
NOINLINE void add(long &total, const int &by) { total += by; }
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
    ns::reference = 8;
    ns::row[2] = 9;
    ns::title[1] = 'x';
    ns::seeded.seed = 10;
    __imag__ ns::wave = 0.5;
    ns::diamond.inherited = 0x0b0a;
    ns::joined.inherited = 11;
    long sum = 0;
    ns::add(sum, 1), ns::add(sum, 20);
    ns::next(), ns::overloaded(1), ns::overloaded(1.0);
    try { ns::thrower(); } catch (...) { ns::next(); }
}
