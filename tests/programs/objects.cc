// The planted bugs of objects.c in C++, and the ways in which C++ returns and ends an object.
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#define HOOKED __attribute__((noinline))

struct Conn {
    long id = 0;
    int fd;
    volatile int refs = 1;
    volatile long bytes = 0;
    explicit Conn(int fd) : fd(fd) {}
};

HOOKED Conn *conn_new(int fd) {
    if (fd < 0) throw std::runtime_error("closed");
    return new Conn(fd);
}

HOOKED std::unique_ptr<Conn> owned(int fd) { return std::make_unique<Conn>(fd); }
HOOKED std::shared_ptr<Conn> shared(int fd) { return std::make_shared<Conn>(fd); }
HOOKED void release(Conn *conn) { conn->refs = conn->refs - 1; }
HOOKED void stray(Conn *conn) { conn->refs = 99; }

HOOKED void conn_close(Conn *conn) {
    delete conn;
    asm volatile("" ::: "memory");
}

int main(int, char **argv) {
    std::string scene = argv[1];
    int count = std::atoi(argv[2]);
    if (scene == "smart") {
        stray(owned(count).get()), stray(shared(count).get());
        // Both blocks are something else's now.
        for (int size : {24, 40}) stray(reinterpret_cast<Conn *>(new char[size] + size - 24));
        return 0;
    }
    std::vector<Conn *> all;
    all.reserve(count);
    for (int fd = -2; fd < count; fd++) {
        try {
            all.push_back(conn_new(fd));
        } catch (const std::runtime_error &) {
        }
    }
    for (Conn *conn : all) scene == "chosen" ? stray(conn) : release(conn);
    if (scene == "release") release(all[count - 2]);
    for (Conn *conn : all) conn_close(conn);
    if (scene == "after_free") stray(all.back());
    for (int i = 0; i < count; i++) stray(new Conn(i));
}
