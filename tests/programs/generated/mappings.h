/* The operations on whole pages of the area. Those that leave the bytes alone take their size from the step's value. */

#define READ_WRITE (PROT_READ | PROT_WRITE)

static uint8_t *new_mapping(long size, int flags) {
    return (uint8_t *)MUST(mmap(NULL, size, READ_WRITE, flags | MAP_ANONYMOUS, -1, 0));
}

OPERATION(dontneed) { return madvise(at, step->length, MADV_DONTNEED); }
OPERATION(free_and_reclaim) { return madvise(at, step->length, MADV_FREE) ?: madvise(at, step->length, MADV_PAGEOUT); }

OPERATION(map_over) {
    return mmap(at, step->length, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == at ? 0 : -1;
}

/* Other pages, with other bytes, take the place of the area's. */
OPERATION(remap_over) {
    uint8_t *other = memcpy(new_mapping(step->length, MAP_PRIVATE), source_of(step), step->length);
    return mremap(other, step->length, step->length, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at ? 0 : -1;
}

/* The page moves away, and leaves its mapping empty. */
OPERATION(remap_away) {
    long moved = syscall(SYS_mremap, at, step->length, step->length, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
    return moved < 0 ? moved : munmap((void *)moved, step->length);
}

/* The whole area moves, and the pointer follows it. */
OPERATION(move) {
    end_memory(BY_MOVE);
    uint8_t *target = new_mapping(AREA_SIZE, MAP_PRIVATE);
    long result = mremap(area, AREA_SIZE, AREA_SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target ? 0 : -1;
    if (result == 0) area = target;
    begin_memory(BY_MOVE, memory, tick());
    behind_pointer = (union area *)area;
    return result;
}

OPERATION(populate) { return madvise(at, step->value, 23 /* MADV_POPULATE_WRITE */); }
OPERATION(page_out) { return madvise(at, step->value, MADV_PAGEOUT); }
OPERATION(dontdump) { return madvise(at, step->value, MADV_DONTDUMP) ?: madvise(at, step->value, MADV_DODUMP); }
OPERATION(mlock) { return mlock(at, step->value) ?: munlock(at, step->value); }
OPERATION(mprotect) { return mprotect(at, step->value, PROT_NONE) ?: mprotect(at, step->value, READ_WRITE); }

/* The read must fail with EFAULT. */
OPERATION(read_into_read_only) {
    int input = MUST(open("/dev/zero", O_RDONLY));
    MUST(mprotect(area, AREA_SIZE, PROT_READ));
    long result = closing(input, read(input, at, 8));
    MUST(mprotect(area, AREA_SIZE, READ_WRITE));
    return result;
}

static volatile int guard_faults;

static void lift_guard(int signal) {
    guard_faults++;
    MUST(mprotect(area, AREA_SIZE, READ_WRITE));
}

/* The body's first store faults, and is made again after a handler has allowed it, as under a garbage collector. */
OPERATION(guarded) {
    guard_faults = 0;
    handle(SIGSEGV, lift_guard, 0);
    MUST(mprotect(area, AREA_SIZE, PROT_READ));
    run_body(step);
    MUST(mprotect(area, AREA_SIZE, READ_WRITE));
    handle(SIGSEGV, SIG_DFL, 0);
    return guard_faults;
}
