//! The debug registers as a debugger sets them: where perf is forbidden, or a thread must be stepped.

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Setting {
    pub addr: u64,
    pub len: u64,
    /// perf's `bp_type`.
    pub kind: u32,
}

#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use super::Setting;
    use crate::sys::ptrace::{SignalInfo, ptrace};
    use perf_event_open_sys::bindings::{HW_BREAKPOINT_W, HW_BREAKPOINT_X};

    const FIRST: usize = std::mem::offset_of!(libc::user, u_debugreg);

    fn write(tid: i32, index: usize, value: u64) -> nix::Result<()> {
        // SAFETY: the offset is into the tracee's user area, and the value is no pointer.
        unsafe { ptrace(libc::PTRACE_POKEUSER.into(), tid, FIRST + index * 8, value as usize) }.map(drop)
    }

    /// Replaces all of a stopped thread's settings.
    pub fn set(tid: i32, settings: &[Setting]) -> nix::Result<()> {
        // Enabling with the smallest length first lets the kernel accept any new address.
        write(tid, 7, 0)?;
        let mut control = 0;
        for (index, &Setting { addr, len, kind }) in settings.iter().enumerate() {
            write(tid, index, addr)?;
            let condition = match (kind, len) {
                (HW_BREAKPOINT_X, _) => 0,
                (_, 8) => 2 << 2 | if kind == HW_BREAKPOINT_W { 1 } else { 3 },
                _ => (len - 1) << 2 | if kind == HW_BREAKPOINT_W { 1 } else { 3 },
            };
            control |= 1 << (2 * index) | condition << (16 + 4 * index);
        }
        write(tid, 7, control)
    }

    /// Which of `settings` fired since the last call, as a bit mask.
    pub fn fired(tid: i32, _settings: &[Setting], _info: SignalInfo) -> u32 {
        unreported(tid).and_then(|mask| write(tid, 6, 0).ok().map(|()| mask)).unwrap_or(0)
    }

    /// What the next call of [`fired`] will give, or `None` if the thread is not stopped.
    pub fn unreported(tid: i32) -> Option<u32> {
        let mut status = 0u64;
        // SAFETY: the raw system call writes one word through the pointer.
        let read = unsafe { ptrace(libc::PTRACE_PEEKUSER.into(), tid, FIRST + 48, &raw mut status as usize) };
        read.ok().map(|_| status as u32 & 0xf)
    }
}

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;

#[cfg(target_arch = "aarch64")]
mod aarch64 {
    use super::Setting;
    use crate::sys::ptrace::{GENERAL_REGISTERS, SignalInfo, read_registers, write_registers};
    use perf_event_open_sys::bindings::HW_BREAKPOINT_X;

    const BREAKPOINTS: u32 = 0x402;
    const WATCHPOINTS: u32 = 0x403;

    /// A trap comes before its access here, so no access is made that has yet to be reported.
    pub fn unreported(_tid: i32) -> Option<u32> {
        Some(0)
    }

    /// Replaces all of a stopped thread's settings.
    pub fn set(tid: i32, settings: &[Setting]) -> nix::Result<()> {
        for set in [BREAKPOINTS, WATCHPOINTS] {
            let mut words = [0u64; 33];
            read_registers(tid, set, &mut words)?;
            // Writing an entry reserves its slot for good, so leave those that were never used.
            let used = words[1..].chunks(2).take_while(|entry| entry[0] != 0).count();
            for entry in words[1..].chunks_mut(2) {
                entry[1] &= !1;
            }
            let mut count = 0;
            for &Setting { addr, len, kind } in
                settings.iter().filter(|setting| (setting.kind == HW_BREAKPOINT_X) == (set == BREAKPOINTS))
            {
                let bytes = if kind == HW_BREAKPOINT_X { 0xf } else { ((1 << len) - 1) << (addr % 8) };
                words[1 + 2 * count] = if kind == HW_BREAKPOINT_X { addr } else { addr & !7 };
                words[2 + 2 * count] = bytes << 5 | u64::from(kind & 3) << 3 | 0b101;
                count += 1;
            }
            write_registers(tid, set, &words[..1 + 2 * used.max(count)])?;
        }
        Ok(())
    }

    /// Which of `settings` may have caused this signal, as a bit mask. The address is only somewhere
    /// near the access, so every setting within one cache line counts and the decoder sorts them out.
    pub fn fired(tid: i32, settings: &[Setting], info: SignalInfo) -> u32 {
        let mut words = [0u64; 34];
        let at_pc = read_registers(tid, GENERAL_REGISTERS, &mut words).is_ok() && words[32] == info.addr;
        let fired = |&Setting { addr, kind, .. }: &Setting| match kind {
            HW_BREAKPOINT_X => addr == info.addr,
            _ => !at_pc && addr.abs_diff(info.addr << 8 >> 8) <= 64,
        };
        settings.iter().enumerate().map(|(index, setting)| u32::from(fired(setting)) << index).sum()
    }
}
