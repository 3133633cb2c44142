//! The routines that translated code calls inside a replay, and the layout of the memory that they use.
//!
//! That memory is the *arena*. It begins with these routines and the code cache. A *context* of named words, a table
//! for indirect branches, a log, a trace and a cache of block sizes follow. All those are shared with tripline. The *shadow*
//! comes last, and `gs` points to it. It has one byte of [`mark`]s for each value of an address's low 32 bits. Two
//! addresses can therefore share a byte, so a mark counts only if the address's *chunk* is in [`context::OWNERS`].
//!
//! The routines change no register and no flag, and run on a stack of their own. Whatever they cannot do, they leave to
//! tripline, with a trap or simply by faulting. The registers in [`SCRATCH`] and the flags are in the context then.
//! Writing the calls is left to `arch`, and filling the context to `replay::play::checks`.

/// The offsets of the arena's parts.
pub mod arena {
    pub const CONTEXT: u32 = 256 << 20;
    /// For each value of a branch target's low 16 bits, the address of the code that compares it with known targets.
    pub const BRANCH_TABLE: u32 = CONTEXT + (64 << 10);
    pub const LOG: u32 = BRANCH_TABLE + (8 << 16);
    /// A record may begin before this offset, and has room to end.
    pub const LOG_LIMIT: u32 = LOG + (1 << 20);
    /// The trace of a traced replay. A page without access follows it, so a thread faults when the trace is full.
    pub const TRACE: u32 = LOG_LIMIT + 2 * MAX_STACK_COPY;
    pub const TRACE_END: u32 = TRACE + (2 << 20);
    /// For each value of bits 4 to 27 of a block's address, a word with the address above [`SIZE_BITS`] of size.
    /// While objects are followed, it has each return address with a hook instead, by its low 24 bits.
    pub const SIZES: u32 = TRACE_END + 4096;
    pub const SHADOW: u32 = SIZES + (8 << 24);
    /// An access that begins just below 4 GiB ends in one more page of shadow.
    pub const LEN: u64 = SHADOW as u64 + (1 << 32) + 4096;

    pub const MAX_STACK_COPY: u32 = 64 << 10;
    pub const SIZE_BITS: u32 = 17;
    pub const CHUNK_BITS: u32 = 20;
}

/// The offsets in the arena of the context's fields, each a word unless it says otherwise.
pub mod context {
    /// 16 words: general registers that are in use for something else, by their numbers in instructions.
    pub const SAVED: u32 = super::arena::CONTEXT;
    pub const FLAGS: u32 = SAVED + 128;
    /// The routines' arguments. For an allocator's call, the first two are the factors of the size.
    pub const ADDRESS: u32 = FLAGS + 8;
    pub const WIDTH: u32 = ADDRESS + 8;
    pub const KIND: u32 = WIDTH + 8;
    /// The marks on the access that is being made, or 0 if it is of no interest.
    pub const MARKS: u32 = KIND + 8;
    /// The address of the log's next record, and the address from which there is no room. A limit of 0 asks for a stop.
    pub const CURSOR: u32 = MARKS + 8;
    pub const LIMIT: u32 = CURSOR + 8;
    /// The stack is copied up to `STACK_TOP`, if the stack pointer is not below `STACK_LOW`.
    pub const STACK_LOW: u32 = LIMIT + 8;
    pub const STACK_TOP: u32 = STACK_LOW + 8;
    pub const THREAD_POINTER: u32 = STACK_TOP + 8;
    pub const TID: u32 = THREAD_POINTER + 8;
    pub const PID: u32 = TID + 8;
    /// Set to 1 by every return instruction, and cleared by every record.
    pub const RETURNED: u32 = PID + 8;
    /// The kinds of access that are of interest in bytes with [`mark::FOLLOWED`](super::mark::FOLLOWED).
    pub const FOLLOWED_ACCESS: u32 = RETURNED + 8;
    /// Four words on the allocator's call that the thread is in: the negated address of its return address or else 0,
    /// that return address, the size that is asked for, and the call's [`kind`](super::kind).
    pub const CALL: u32 = FOLLOWED_ACCESS + 8;
    /// The offset and the length of the place in each object.
    pub const PLACE: u32 = CALL + 32;
    /// The stack pointer at a hook for objects that tripline has just dealt with, so that the routine must not.
    pub const HANDLED: u32 = PLACE + 16;
    /// For each number in [`mark::FILTER`](super::mark::FILTER), the address of its code, and how many accesses it has
    /// dropped.
    pub const FILTERS: u32 = HANDLED + 8;
    pub const DROPPED: u32 = FILTERS + 64;
    /// 64 bytes: what the accessed memory held before the instruction.
    pub const OLD: u32 = DROPPED + 64;
    /// 64 bytes: the indexes of a gather or scatter, or the bit number of `bt` and its like.
    pub const INDEXES: u32 = OLD + 64;
    /// The address of the trace's next record.
    pub const TRACE_CURSOR: u32 = INDEXES + 64;
    /// For each chunk of the shadow, 32 bits: 0 if it has no marks, 1 more than the high half of the marked addresses,
    /// or all ones if those differ.
    pub const OWNERS: u32 = SAVED + 4096;
    pub const OWN_STACK: u32 = super::arena::BRANCH_TABLE;
}

/// The bits of a byte of the shadow.
pub mod mark {
    pub const WRITE: u8 = 1;
    pub const READ: u8 = 2;
    /// The thread must stop after the access.
    pub const HOLD: u8 = 4;
    /// The byte is the first of what `old` and `new` stand for in its filter.
    pub const UNIT: u8 = 8;
    /// The byte is in a freed block or in a live object's place, whichever the routines follow.
    pub const FOLLOWED: u8 = 16;
    /// The number of the filter that may drop an access, or 0.
    pub const FILTER: u8 = 0xe0;
}

/// The bits of [`context::KIND`]. For an access, [`mark::WRITE`] and [`mark::READ`] are among them.
pub mod kind {
    /// The routines cannot do the work, and leave it to tripline.
    pub const ASKS: u8 = 4;
    /// The instruction has a `rep` prefix.
    pub const REPEATS: u8 = 8;
    /// The instruction's accesses are dropped wherever they have a filter.
    pub const ALLOWED: u8 = 16;
    /// A bit number in `INDEXES` moves the address.
    pub const BIT_STRING: u8 = 32;
    pub const FREES: u8 = 64;
    pub const ALLOCATES: u8 = 128;
}

/// The bits of [`context::KIND`] at a hook for objects.
pub mod hook {
    pub const IS_RETURN: u8 = 1;
    pub const AWAITS_RESULT: u8 = 2;
    pub const COPIES_STACK: u8 = 4;
    pub const READS_HEADER: u8 = 8;
}

/// The offsets in a record of the log. A record begins with the return address of the routine that wrote it.
pub mod record {
    /// For the return of an allocating function, the result and the record's end follow at once.
    pub const RESULT: usize = 8;
    pub const RETURNED: usize = 8;
    /// For a hook for objects, the word before the first argument.
    pub const HEADER: usize = 8;
    pub const REGISTERS: usize = 16;
    pub const FLAGS: usize = REGISTERS + 128;
    pub const STACK_LEN: usize = FLAGS + 8;
    /// The stack, padded to whole words. That ends the record of an allocator's call.
    pub const STACK: usize = STACK_LEN + 8;

    /// For an access, these follow the stack: its address, the address and length of the *window* of memory around
    /// it, the 64 old bytes, and the window, padded to whole words.
    pub const OLD: usize = 24;
    pub const WINDOW: usize = OLD + 64;
    /// How far the window reaches on each side. No part that a hit shows is longer.
    pub const MARGIN: u64 = 256;
}

/// The offsets of the routines in the arena.
pub mod routine {
    /// A trap, for an indirect branch whose target is not in the table.
    pub const UNKNOWN_TARGET: u32 = 0;
    /// Looks at the marks on `WIDTH` bytes at `ADDRESS`, and keeps the bytes if the access is of interest.
    pub const BEFORE: u32 = 8;
    /// Runs the filter on such an access, and logs it.
    pub const AFTER: u32 = 16;
    /// Logs a call of the allocator, and marks the block that it frees.
    pub const CALL: u32 = 24;
    /// Logs the return from such a call, and unmarks the block that it hands out.
    pub const RETURN: u32 = 32;
    /// Logs an entry or a return of a function that makes or frees objects, and marks the place in the result.
    pub const OBJECT: u32 = 40;
    pub const END: u32 = 3072;
}

/// The registers that the routines use, as a bit for each number in instructions: rax, rcx, rdx, rsp, rsi, rdi and r8.
pub const SCRATCH: u16 = 0b1_1101_0111;

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    include_str!("check_code.s"),
    saved = const context::SAVED,
    flags = const context::FLAGS,
    address = const context::ADDRESS,
    width = const context::WIDTH,
    kind = const context::KIND,
    marks = const context::MARKS,
    cursor = const context::CURSOR,
    limit = const context::LIMIT,
    stack_low = const context::STACK_LOW,
    stack_top = const context::STACK_TOP,
    returned = const context::RETURNED,
    followed_access = const context::FOLLOWED_ACCESS,
    call = const context::CALL,
    filters = const context::FILTERS,
    dropped = const context::DROPPED,
    old = const context::OLD,
    indexes = const context::INDEXES,
    owners = const context::OWNERS,
    own_stack = const context::OWN_STACK,
    sizes = const arena::SIZES,
    size_bits = const arena::SIZE_BITS,
    chunk_bits = const arena::CHUNK_BITS,
    accesses = const mark::WRITE | mark::READ,
    hold = const mark::HOLD,
    place = const context::PLACE,
    handled = const context::HANDLED,
    is_return = const hook::IS_RETURN,
    awaits_result = const hook::AWAITS_RESULT,
    copies_stack = const hook::COPIES_STACK,
    reads_header = const hook::READS_HEADER,
    record_header = const record::HEADER,
    followed = const mark::FOLLOWED,
    filter = const mark::FILTER,
    asks = const kind::ASKS,
    repeats = const kind::REPEATS,
    allowed = const kind::ALLOWED,
    bit_string = const kind::BIT_STRING,
    frees = const kind::FREES,
    allocates = const kind::ALLOCATES,
    record_returned = const record::RETURNED,
    record_registers = const record::REGISTERS,
    record_flags = const record::FLAGS,
    record_stack_len = const record::STACK_LEN,
    record_stack = const record::STACK,
    record_old = const record::OLD,
    record_window = const record::WINDOW,
    margin = const record::MARGIN,
    end = const routine::END,
);

/// No other processor has a translator.
#[cfg(not(target_arch = "x86_64"))]
pub fn code() -> &'static [u8] {
    &[]
}

/// The routines, where they lie in tripline's own text.
#[cfg(target_arch = "x86_64")]
pub fn code() -> &'static [u8] {
    unsafe extern "C" {
        static tripline_check_code: [u8; routine::END as usize];
    }
    // SAFETY: the assembly defines the symbol, pads it to this length, and never changes it.
    unsafe { &tripline_check_code }
}
