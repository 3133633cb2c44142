/* Crashes in which the last write to the bad value is correct code that looks like an overrun, or like a write over
   the allocator's records. The mistake is elsewhere: a missing check, a stale pointer or a bad free. */
#include "bugs/bug.h"
#include <stddef.h>
#include <ucontext.h>

struct user { char name[8]; long *visits; };
long counter;

APART long visits_of(struct user *user) { return *user->visits; }
APART void *hidden(void *pointer) { return pointer; }
APART size_t size(size_t bytes) { return bytes; }
APART void release(void *block) { free(block); }

/* The next owner of a freed block fills it, while a stale pointer of another type is still in view. */
char *greeting;
APART long reused(void) {
    struct user *user = hidden(malloc(32));
    user->visits = &counter;
    release(user);
    greeting = malloc(32);
    strcpy(greeting, hidden("welcome to the next owner"));
    return visits_of(user);
}

/* The same in a pool. */
static _Alignas(16) char cell[64];
APART void *pool_get(void) { return cell; }
APART long pooled(void) {
    struct user *user = pool_get();
    user->visits = &counter;
    sprintf(pool_get(), "%s of the same cell", (char *)hidden("the next owner"));
    return visits_of(user);
}

/* A fill of whole members, from an array to the end of the struct. */
struct session { long id; char token[8]; long *uses; } session = {.uses = &counter};
APART long cleared(void) {
    memset(session.token, 0, size(sizeof session - offsetof(struct session, token)));
    return *session.uses;
}

/* Copies of a whole struct that begins with an array: by memcpy, by a loop over its bytes or words, and by read. */
struct user blank = {"nobody", (long *)0x4142434445464748}, current = {"ann", &counter};
APART long copied(void) {
    memcpy(&current, &blank, size(sizeof blank));
    return visits_of(&current);
}

APART long bytewise(void) {
    for (size_t at = 0; at < size(sizeof blank); at++) ((char *)&current)[at] = ((char *)&blank)[at];
    return visits_of(&current);
}

struct totals { long sums[2]; long *last; } totals = {.last = &counter};
APART void clear_words(long *words, size_t count) {
    for (size_t at = 0; at < count; at++) ((volatile long *)words)[at] = 0;
}
APART long wordwise(void) {
    clear_words((long *)&totals, 3);
    return *totals.last;
}

APART long received(void) {
    int ends[2];
    if (pipe(ends) || write(ends[1], &blank, sizeof blank) < 0) return 0;
    return read(ends[0], &current, sizeof current) + visits_of(&current);
}

/* A member that is set by its offset, as an option table does. */
APART void set_option(struct totals *all, size_t offset, long value) { *(long *)((char *)all + offset) = value; }
APART long by_offset(void) {
    set_option(&totals, offsetof(struct totals, last), 0);
    return *totals.last;
}

/* A trailing array with more room than its type says, whose text is then taken for a pointer. */
struct message { long kind; char text[8]; };
APART long trailing(void) {
    struct message *message = hidden(malloc(sizeof *message + 32));
    strcpy(message->text, hidden("longer than eight bytes"));
    return **(long **)hidden(message + 1) + message->kind;
}

/* The longer member of a union is written, and the other one is read. */
union { struct user user; char line[32]; } either;
APART long overlaid(void) {
    strcpy(either.line, hidden("a line of some length"));
    return visits_of(&either.user);
}

/* A function of the C library writes through its second pointer, which lies behind the first. */
struct { char line[8]; long *target; } parsed = {"0x20", &counter};
APART long scanned(void) { return sscanf(parsed.line, "%p", (void **)&parsed.target) + *parsed.target; }

/* The compiler folds the constant into the base, which then lies in the array before. */
struct { long flags; long counts[4]; long *slots[4]; } table;
APART void drop_slot(long number) { table.slots[number - 4] = (long *)8; }
APART long biased(void) {
    drop_slot(5);
    return *table.slots[size(1)];
}

/* The same on the heap, where the base is then the first byte of the block before. */
APART void drop_from(long **slots, long number) { slots[number - 4] = (long *)8; }
APART long biased_block(void) {
    hidden(malloc(24));
    long **slots = hidden(malloc(24));
    drop_from(slots, 5);
    return *slots[1];
}

/* A coroutine's stack is freed while it is suspended, and the next owner writes where its canary was. */
static ucontext_t scheduler, coroutine;
APART void yield(char *line) { swapcontext(&coroutine, &scheduler); }
APART void task(void) {
    char line[64];
    yield(line);
}
APART long suspended(void) {
    char *stack = malloc(32768);
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = 32768};
    makecontext(&coroutine, task, 0);
    swapcontext(&scheduler, &coroutine);
    release(stack);
    memset((char *)hidden(malloc(32768)) + 32768 - 80, 'x', size(80));
    return swapcontext(&scheduler, &coroutine);
}

/* After a double free, the allocator follows a word that the block's rightful owner has written. */
APART void own(long *block) { *block = 0x1238; }
APART long freed_twice(void) {
    void *blocks[9];
    for (int at = 0; at < 9; at++) blocks[at] = hidden(malloc(24));
    for (int at = 0; at < 9; at++) release(blocks[at]);
    release(blocks[7]);
    for (int at = 0; at < 20; at++) own(hidden(malloc(24)));
    return 0;
}

/* A stale pointer is freed, and the size that it once had before it is now a word of a larger block. */
APART long freed_inside(void) {
    long *first = hidden(malloc(2000)), *second = hidden(malloc(2000));
    hidden(malloc(24));
    release(second), release(first);
    own((long *)hidden(malloc(4000)) + 251);
    release(second);
    return 0;
}

/* A list's terminator is the null that a caller does not check. */
struct node { struct node *next; long key; } *list;
APART void append(long key) {
    struct node *node = malloc(sizeof *node);
    *node = (struct node){list, key};
    list = node;
}
APART long unchecked(void) {
    append(1);
    return list->next->key;
}

int main(int argc, char **argv) {
#define SCENE(name) if (strcmp(argv[1], #name) == 0) return name();
    SCENE(reused) SCENE(pooled) SCENE(cleared) SCENE(copied) SCENE(bytewise) SCENE(wordwise) SCENE(received)
    SCENE(by_offset) SCENE(trailing) SCENE(overlaid) SCENE(scanned) SCENE(biased) SCENE(freed_twice)
    SCENE(freed_inside) SCENE(biased_block) SCENE(suspended) SCENE(unchecked)
}
