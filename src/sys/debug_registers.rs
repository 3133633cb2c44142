//! Sets a thread's debug registers through ptrace, as gdb does.
//!
//! tripline uses this where perf events are forbidden, or where it must step a thread itself. The thread must
//! be stopped, and traced by the calling thread. Each processor's module offers the same three functions.
//! Callers must respect the processor's rules for the number, length and alignment of breakpoints.

use perf_event_open_sys::bindings::{HW_BREAKPOINT_R, HW_BREAKPOINT_W, HW_BREAKPOINT_X};

/// The breakpoint in one debug register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DebugRegister {
    pub addr: u64,
    pub len: u64,
    /// perf's `bp_type`.
    pub kind: u32,
}

impl DebugRegister {
    pub fn execute(addr: u64, len: u64) -> Self {
        Self { addr, len, kind: HW_BREAKPOINT_X }
    }

    pub fn write(addr: u64, len: u64) -> Self {
        Self { addr, len, kind: HW_BREAKPOINT_W }
    }

    pub fn is_execute(self) -> bool {
        self.kind == HW_BREAKPOINT_X
    }

    pub fn sees_reads(self) -> bool {
        self.kind & HW_BREAKPOINT_R != 0
    }

    pub fn sees_writes(self) -> bool {
        self.kind & HW_BREAKPOINT_W != 0
    }
}

#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use super::DebugRegister;
    use crate::sys::ptrace::{SignalInfo, ptrace};
    use perf_event_open_sys::bindings::{HW_BREAKPOINT_W, HW_BREAKPOINT_X};

    /// The offset of DR0 in `struct user`. DR0 to DR3 hold addresses.
    const FIRST: usize = std::mem::offset_of!(libc::user, u_debugreg);
    /// DR6, whose low four bits say which breakpoints have fired.
    const STATUS: usize = 6;
    /// DR7, which enables each breakpoint and gives its length and its kind of access.
    const CONTROL: usize = 7;

    fn write(tid: i32, index: usize, value: u64) -> nix::Result<()> {
        // SAFETY: the offset is into the tracee's user area, and the value is not used as a pointer.
        unsafe { ptrace(libc::PTRACE_POKEUSER.into(), tid, FIRST + index * 8, value as usize) }.map(drop)
    }

    /// Replaces all the breakpoints of a stopped thread.
    pub fn set(tid: i32, settings: &[DebugRegister]) -> nix::Result<()> {
        // The kernel checks a new address against the old length. Clearing DR7 first lets it accept any
        // address.
        write(tid, CONTROL, 0)?;
        let mut control = 0;
        for (index, &DebugRegister { addr, len, kind }) in settings.iter().enumerate() {
            write(tid, index, addr)?;
            // The low two bits are the kind of access, and the high two the length.
            let access = if kind == HW_BREAKPOINT_W { 0b01 } else { 0b11 };
            let length = if len == 8 { 0b10 } else { len.saturating_sub(1) };
            let condition = if kind == HW_BREAKPOINT_X { 0 } else { length << 2 | access };
            control |= 1 << (2 * index) | condition << (16 + 4 * index);
        }
        write(tid, CONTROL, control)
    }

    /// Which breakpoints have fired since the last call, as a bit mask over the indexes given to [`set`].
    pub fn fired(tid: i32, _settings: &[DebugRegister], _info: SignalInfo) -> u32 {
        unreported(tid).and_then(|mask| write(tid, STATUS, 0).ok().map(|()| mask)).unwrap_or(0)
    }

    /// What the next call of [`fired`] will give, or `None` if the thread is not stopped.
    pub fn unreported(tid: i32) -> Option<u32> {
        let (mut status, offset) = (0u64, FIRST + STATUS * 8);
        // SAFETY: the raw syscall writes one word through the pointer.
        unsafe { ptrace(libc::PTRACE_PEEKUSER.into(), tid, offset, &raw mut status as usize) }.ok()?;
        Some(status as u32 & 0xf)
    }
}

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;

#[cfg(target_arch = "aarch64")]
mod aarch64 {
    use super::DebugRegister;
    use crate::sys::ptrace::{GENERAL_REGISTERS, SignalInfo, read_registers, write_registers};
    use perf_event_open_sys::bindings::HW_BREAKPOINT_X;

    /// The register sets `NT_ARM_HW_BREAK` and `NT_ARM_HW_WATCH`. Each has one word of information, followed
    /// by an address and a control word for each of 16 registers.
    const BREAKPOINTS: u32 = 0x402;
    const WATCHPOINTS: u32 = 0x403;

    /// Always an empty mask. A trap comes before its access here, so no access can be waiting to be reported.
    pub fn unreported(_tid: i32) -> Option<u32> {
        Some(0)
    }

    /// Replaces all the breakpoints of a stopped thread.
    pub fn set(tid: i32, settings: &[DebugRegister]) -> nix::Result<()> {
        for set in [BREAKPOINTS, WATCHPOINTS] {
            let mut words = [0u64; 33];
            read_registers(tid, set, &mut words)?;
            // Writing an entry reserves its debug register for good, so entries that were never used are left
            // out.
            let used = words[1..].chunks(2).take_while(|entry| entry[0] != 0).count();
            for entry in words[1..].chunks_mut(2) {
                entry[1] &= !1;
            }
            let mut count = 0;
            for &DebugRegister { addr, len, kind } in
                settings.iter().filter(|setting| (setting.kind == HW_BREAKPOINT_X) == (set == BREAKPOINTS))
            {
                let bytes = if kind == HW_BREAKPOINT_X { 0xf } else { ((1 << len) - 1) << (addr % 8) };
                words[1 + 2 * count] = if kind == HW_BREAKPOINT_X { addr } else { addr & !7 };
                // The control word has the byte mask and the kind of access. Its low bits enable it for user
                // mode.
                words[2 + 2 * count] = bytes << 5 | u64::from(kind & 3) << 3 | 0b101;
                count += 1;
            }
            write_registers(tid, set, &words[..1 + 2 * used.max(count)])?;
        }
        Ok(())
    }

    /// Which of `settings` may have caused this signal, as a bit mask. The reported address is only somewhere
    /// near the access. So, as a heuristic, every data breakpoint within 64 bytes counts, and the caller must
    /// decode the instruction to tell them apart.
    pub fn fired(tid: i32, settings: &[DebugRegister], info: SignalInfo) -> u32 {
        let mut words = [0u64; 34];
        let at_pc = read_registers(tid, GENERAL_REGISTERS, &mut words).is_ok() && words[32] == info.addr;
        let fired = |&DebugRegister { addr, kind, .. }: &DebugRegister| match kind {
            HW_BREAKPOINT_X => addr == info.addr,
            _ => !at_pc && addr.abs_diff(info.addr << 8 >> 8) <= 64,
        };
        settings.iter().enumerate().map(|(index, setting)| u32::from(fired(setting)) << index).sum()
    }
}
