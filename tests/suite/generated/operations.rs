//! The operations of tests/programs/generated that write, and what the generator and the checker must know of each.

/// What makes a write. The manual promises more for some kinds of writer than for others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    /// One instruction that stores once.
    Instruction,
    /// A string instruction or a routine of the C library, which may store many times.
    Copy,
    /// The kernel, through the process's own mapping.
    Syscall,
    /// The kernel or a device, through another mapping of the page. No debug register can see that.
    Alias,
    /// The kernel discards or replaces the page, and stores nothing.
    Replacement,
    /// The step writes nothing, but logs what its bytes hold.
    Nobody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// 1, 2, 4 or 8 bytes.
    Integer,
    Exactly(usize),
    /// Any multiple of the first number, up to the second.
    Multiple(usize, usize),
}

/// Which bytes of its range an operation writes, given the step's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    All,
    /// Each bit of the value selects an element of this size.
    Elements(usize),
    /// One 4-byte element from the start on, for each of the value's low 16 bits that is set.
    Compressed,
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub name: &'static str,
    pub writer: Writer,
    pub size: Size,
    pub mask: Mask,
    /// The address must be a multiple of the length, up to a page.
    pub is_aligned: bool,
    /// The bytes differ from run to run.
    pub varies: bool,
    /// The operation gives the same result while other threads run steps too.
    pub is_reentrant: bool,
    /// A flag of /proc/cpuinfo.
    pub feature: &'static str,
}

impl Operation {
    const fn new(name: &'static str, writer: Writer, size: Size) -> Self {
        let (mask, feature) = (Mask::All, "sse2");
        Self { name, writer, size, mask, is_aligned: false, varies: false, is_reentrant: true, feature }
    }

    const fn aligned(self) -> Self {
        Self { is_aligned: true, ..self }
    }

    const fn varying(self) -> Self {
        Self { varies: true, ..self }
    }

    const fn alone(self) -> Self {
        Self { is_reentrant: false, ..self }
    }

    const fn needs(self, feature: &'static str) -> Self {
        Self { feature, ..self }
    }

    const fn masked(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    /// Whether the byte at `index` of the step's range is written.
    pub fn writes(&self, index: usize, value: u64) -> bool {
        match self.mask {
            Mask::All => true,
            Mask::Elements(size) => value >> (index / size) & 1 == 1,
            Mask::Compressed => index / 4 < (value as u16).count_ones() as usize,
        }
    }
}

const fn integer(name: &'static str) -> Operation {
    Operation::new(name, Writer::Instruction, Size::Integer)
}

const fn store(name: &'static str, length: usize) -> Operation {
    Operation::new(name, Writer::Instruction, Size::Exactly(length))
}

const fn copy(name: &'static str, unit: usize, most: usize) -> Operation {
    Operation::new(name, Writer::Copy, Size::Multiple(unit, most))
}

const fn input(name: &'static str, most: usize) -> Operation {
    Operation::new(name, Writer::Syscall, Size::Multiple(1, most))
}

const fn syscall(name: &'static str, length: usize) -> Operation {
    Operation::new(name, Writer::Syscall, Size::Exactly(length))
}

pub const INTEGERS: &[Operation] = &[
    integer("mov"),
    integer("mov_constant"),
    integer("add"),
    integer("adc"),
    integer("and"),
    integer("xor"),
    integer("or_nothing"),
    integer("inc"),
    integer("neg"),
    integer("not"),
    integer("shl"),
    integer("ror"),
    integer("lock_add").aligned(),
    integer("lock_sub").aligned(),
    integer("lock_or").aligned(),
    integer("lock_dec").aligned(),
    integer("xadd").aligned(),
    integer("xchg").aligned(),
    integer("cmpxchg").aligned(),
];

pub const STORES: &[Operation] = &[
    store("mov_high_byte", 1),
    store("mov_indexed", 4),
    store("movbe", 8).needs("movbe"),
    store("movnti", 8),
    store("setcc", 1),
    store("btc", 4).aligned(),
    store("cmpxchg16b", 16).aligned().needs("cx16"),
    store("fstp", 8),
    store("fstp_extended", 10),
    store("movss", 4),
    store("movhps", 8),
    store("pextrw", 2).needs("sse4_1"),
    store("movups", 16),
    store("vmovdqu", 32).needs("avx"),
    store("vextracti128", 16).needs("avx2"),
    store("vmovdqu64", 64).needs("avx512bw"),
    store("stosl", 4),
    store("movsq", 8),
    store("maskmovdqu", 16).masked(Mask::Elements(1)),
    store("vpmaskmovd", 32).masked(Mask::Elements(4)).needs("avx2"),
    store("masked_bytes", 64).masked(Mask::Elements(1)).needs("avx512bw"),
    store("masked_words", 64).masked(Mask::Elements(4)).needs("avx512bw"),
    store("masked_narrowing", 32).masked(Mask::Elements(2)).needs("avx512bw"),
    store("compress", 64).masked(Mask::Compressed).needs("avx512bw"),
];

pub const COPIES: &[Operation] = &[
    copy("rep_stosb", 1, 5000),
    copy("rep_stosq", 8, 5000),
    copy("rep_movsb", 1, 5000),
    copy("rep_movsl", 4, 5000),
    copy("rep_movsb_backwards", 1, 100),
    copy("memset", 1, 9000),
    copy("memcpy", 1, 9000),
    copy("strncpy", 1, 300),
    Operation::new("scatter", Writer::Copy, Size::Exactly(64)).masked(Mask::Elements(4)).needs("avx512f"),
];

pub const SYSCALLS: &[Operation] = &[
    input("read", 4000),
    input("read_short", 100),
    input("readv", 4000),
    input("pread", 9000),
    input("recvmsg", 4000),
    input("process_vm_readv", 9000),
    input("read_blocking", 300),
    input("read_restarted", 300).alone(),
    input("getrandom", 256).varying(),
    syscall("pipe", 8).alone(),
    syscall("ioctl", 4),
    syscall("epoll_wait", 12),
    syscall("wait4", 4).alone(),
    syscall("get_name", 16),
    syscall("clock_gettime", 16).varying(),
    syscall("sleep_interrupted", 16).varying().alone(),
    syscall("futex_wake_op", 4).aligned(),
];

pub const ALIASES: &[Operation] = &[
    Operation::new("proc_mem", Writer::Alias, Size::Multiple(1, 300)),
    Operation::new("process_vm_writev", Writer::Alias, Size::Multiple(1, 300)),
    Operation::new("read_direct", Writer::Alias, Size::Exactly(4096)).aligned().alone(),
];

/// These need the steps around them to be right, so the generator chooses them by name.
const OTHERS: &[Operation] = &[
    syscall("futex_lock_pi", 4).aligned().varying(),
    syscall("futex_unlock_pi", 4).aligned(),
    Operation::new("dontneed", Writer::Replacement, Size::Exactly(4096)),
    Operation::new("free_and_reclaim", Writer::Replacement, Size::Exactly(4096)).varying(),
    Operation::new("map_over", Writer::Replacement, Size::Exactly(4096)),
    Operation::new("remap_over", Writer::Replacement, Size::Exactly(4096)),
    Operation::new("remap_away", Writer::Replacement, Size::Exactly(4096)),
    Operation::new("look", Writer::Nobody, Size::Integer).varying(),
];

/// `None` for an operation that never writes the place itself.
pub fn named(name: &str) -> Option<&'static Operation> {
    [INTEGERS, STORES, COPIES, SYSCALLS, ALIASES, OTHERS]
        .into_iter()
        .flatten()
        .find(|known| known.name == name)
}
