//! The kernel's structures in the notes of a 64-bit core file, from `linux/elfcore.h`.

use object::Pod;

/// `struct elf_prpsinfo`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ProcessInfo {
    state: u8,
    state_letter: u8,
    zombie: u8,
    nice: i8,
    padding: u32,
    flags: u64,
    uid: u32,
    gid: u32,
    pid: i32,
    parent: i32,
    group: i32,
    session: i32,
    name: [u8; 16],
    arguments: [u8; 80],
}

/// As much of `text` as leaves room for a NUL.
fn terminated<const N: usize>(text: impl IntoIterator<Item = u8>) -> [u8; N] {
    let mut text = text.into_iter().take(N - 1);
    std::array::from_fn(|_| text.next().unwrap_or(0))
}

impl ProcessInfo {
    /// Each argument in `command_line` ends in a NUL.
    pub fn new(pid: i32, name: &str, command_line: &[u8]) -> Self {
        Self {
            state: 0,
            state_letter: 0,
            zombie: 0,
            nice: 0,
            padding: 0,
            flags: 0,
            uid: 0,
            gid: 0,
            pid,
            parent: 0,
            group: 0,
            session: 0,
            name: terminated(name.bytes()),
            arguments: terminated(command_line.iter().map(|&byte| if byte == 0 { b' ' } else { byte })),
        }
    }
}

/// `struct elf_prstatus_common`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct CommonStatus {
    signal_number: i32,
    signal_code: i32,
    signal_errno: i32,
    current_signal: i16,
    padding: u16,
    pending_signals: u64,
    blocked_signals: u64,
    tid: i32,
    parent: i32,
    group: i32,
    session: i32,
    user_time: [i64; 2],
    system_time: [i64; 2],
    children_user_time: [i64; 2],
    children_system_time: [i64; 2],
}

/// `struct elf_prstatus`, on an architecture with `N` words of general registers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ThreadStatus<const N: usize> {
    common: CommonStatus,
    registers: [u64; N],
    has_floats: i32,
    padding: u32,
}

impl<const N: usize> ThreadStatus<N> {
    pub fn new(tid: i32, signal: i32, registers: [u64; N]) -> Self {
        let common = CommonStatus { tid, current_signal: signal as i16, ..CommonStatus::default() };
        Self { common, registers, has_floats: 1, padding: 0 }
    }
}

const _: () = assert!(size_of::<ProcessInfo>() == 136 && size_of::<ThreadStatus<0>>() == 120);

// SAFETY: it is `repr(C)`, holds only integers, and has no implicit padding.
unsafe impl Pod for ProcessInfo {}
// SAFETY: it is `repr(C)`, holds only integers, and has no implicit padding for any `N`.
unsafe impl<const N: usize> Pod for ThreadStatus<N> {}
