//! Has a stopped thread make syscalls for tripline, and then puts the thread back as it was.
//!
//! The syscalls are made from a temporary stub (see [`stubs`]). After the syscall instruction, the stub goes
//! on to restore the thread's registers and signal mask. So if tripline dies at any point, the thread runs
//! through the stub to where it was. No syscall is made that a seccomp filter or syscall user dispatch might
//! answer with a signal. Choosing the thread, and keeping the others stopped, is left to the tracer.

pub(super) mod stubs;

use super::registers;
use crate::arch;
use crate::model::{Addr, Tid};
use crate::sys::ptrace::{self, Resume, SignalInfo, Status};
use crate::target::procfs;
use nix::errno::Errno;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// A stopped thread that is borrowed to make syscalls. All its signals are blocked meanwhile.
pub struct Remote {
    tid: Tid,
    memory: File,
    /// The registers that the thread is given back.
    saved: arch::GeneralSet,
    /// The signal mask that the thread is given back.
    mask: u64,
    stub: Addr,
    stub_len: usize,
    seccomp: Seccomp,
    /// The signal that the thread had stopped for, or 0. It is passed on at the first resume, and as it is
    /// blocked by then, the kernel queues it again.
    signal: i32,
    /// Whether someone else's SIGSTOP came meanwhile. That signal cannot be blocked, so it is sent again at
    /// the end.
    was_stopped: bool,
    /// How the thread has ended, if it was killed meanwhile.
    pub(super) end: Option<Status>,
}

/// How tripline knows that a thread's seccomp filters will not kill it for a syscall.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Seccomp {
    /// The thread has no filter, or its filters are suspended.
    Off,
    /// The thread has exactly tripline's own filters, so each syscall is first tried in a child of
    /// tripline's.
    SameFilters,
}

/// Suspends the thread's seccomp filters, or shows that they are tripline's own.
///
/// Filters are inherited and can only be added to. So a thread that descends from tripline and has as many
/// filters has the same ones. For any other thread the number proves nothing.
fn get_past_seccomp(tid: Tid, is_descendant: bool) -> io::Result<Seccomp> {
    let filters = procfs::seccomp_filter_count(tid);
    let are_own = || filters > Some(0) && filters == procfs::seccomp_filter_count(procfs::own_pid().leader());
    if !procfs::uses_seccomp(tid) || ptrace::suspend_seccomp(tid.0).is_ok() {
        Ok(Seccomp::Off)
    } else if is_descendant && are_own() {
        Ok(Seccomp::SameFilters)
    } else {
        Err(io::Error::other(
            "its seccomp filter could kill it for that, and suspending one takes CAP_SYS_ADMIN and a tripline \
             that has no filter itself",
        ))
    }
}

fn dispatch_refusal() -> io::Error {
    io::Error::other("it uses syscall user dispatch, which would answer tripline's syscalls with SIGSYS")
}

impl Remote {
    /// Borrows a thread, which must be stopped in signal delivery and not inside a syscall. `signal` is the
    /// one that it has stopped for, or 0. `is_descendant` says that the thread descends from tripline.
    pub(super) fn begin(tid: Tid, signal: i32, is_descendant: bool) -> io::Result<Self> {
        if ptrace::dispatches_syscalls(tid.0) == Some(true) {
            return Err(dispatch_refusal());
        }
        let memory = procfs::writable_memory(tid)?;
        let (saved, mask) = (registers::general_words(tid).ok_or(Errno::ESRCH)?, ptrace::signal_mask(tid.0)?);
        let code = arch::syscall_stub(&saved, mask);
        let stub = stubs::find_room(&memory, &procfs::mappings(tid)?, code.len())
            .ok_or_else(|| io::Error::other("its code has no unused bytes to make a syscall from"))?;
        let seccomp = get_past_seccomp(tid, is_descendant)?;
        // Setting the options ends the suspension of the filters.
        memory.write_all_at(&code, stub.get()).inspect_err(|_| _ = ptrace::stop_at_exit(tid.0, false))?;
        let (stub_len, was_stopped) = (code.len(), false);
        let remote =
            Self { tid, memory, saved, mask, stub, stub_len, seccomp, signal, was_stopped, end: None };
        remote.prepare(libc::SYS_gettid, &[])?;
        ptrace::set_signal_mask(tid.0, u64::MAX)?;
        Ok(remote)
    }

    /// Finds out whether syscall user dispatch intercepts the stub's syscalls, where the kernel does not
    /// tell.
    ///
    /// A dispatched syscall is not made, and raises a SIGSYS that the tracer can discard. That signal must
    /// not be blocked for the test, or the kernel would reset its handler.
    pub(super) fn check_dispatch(&mut self) -> io::Result<()> {
        const SYS_USER_DISPATCH: i32 = 2;
        if ptrace::dispatches_syscalls(self.tid.0).is_some() {
            return Ok(());
        }
        if self.signal == libc::SIGSYS {
            return Err(io::Error::other("its thread was about to take a SIGSYS"));
        }
        ptrace::set_signal_mask(self.tid.0, !(1 << (libc::SIGSYS - 1)))?;
        let outcome = self.syscall(libc::SYS_gettid, &[]);
        ptrace::set_signal_mask(self.tid.0, u64::MAX)?;
        match ptrace::signal_info(self.tid.0) {
            Ok(SignalInfo { signal: libc::SIGSYS, code: SYS_USER_DISPATCH, .. }) => Err(dispatch_refusal()),
            // Another process has sent this SIGSYS. It is passed on while blocked, which queues it again.
            Ok(SignalInfo { signal: libc::SIGSYS, .. }) => {
                self.signal = libc::SIGSYS;
                Err(io::Error::other("its thread was about to take a SIGSYS"))
            }
            _ => Ok(outcome.map(drop)?),
        }
    }

    /// Sets the registers so that the thread makes this syscall from the stub when it is resumed.
    fn prepare(&self, number: i64, arguments: &[u64]) -> nix::Result<()> {
        let words = arch::syscall_registers(&self.saved, self.stub, number, arguments);
        registers::write_general_words(self.tid, &words)
    }

    /// Resumes the thread until it comes to a stop that `is_wanted`.
    fn run_until(&mut self, how: Resume, is_wanted: impl Fn(Status) -> bool) -> nix::Result<()> {
        while self.end.is_none() {
            ptrace::resume(self.tid.0, how, std::mem::take(&mut self.signal))?;
            match ptrace::wait(self.tid.0, true)?.ok_or(Errno::ESRCH)?.1 {
                status if is_wanted(status) => return Ok(()),
                Status::Signal(libc::SIGSTOP) => {
                    self.was_stopped |= ptrace::signal_info(self.tid.0).is_ok_and(|info| info.code <= 0);
                }
                Status::Event { event: libc::PTRACE_EVENT_STOP, .. } => {}
                Status::Signal(_) => return Err(Errno::EFAULT),
                status => self.end = Some(status),
            }
        }
        Err(Errno::ESRCH)
    }

    /// Has the thread make one syscall, and returns the result.
    pub fn syscall(&mut self, number: i64, arguments: &[u64]) -> nix::Result<u64> {
        if self.seccomp == Seccomp::SameFilters && !crate::sys::seccomp::survives(number, arguments) {
            return Err(Errno::EPERM);
        }
        self.prepare(number, arguments)?;
        for _entry_and_exit in 0..2 {
            self.run_until(Resume::ToSyscall, |status| status == Status::Syscall)?;
        }
        let registers = registers::general(self.tid).ok_or(Errno::ESRCH)?;
        match registers.general[usize::from(arch::RESULT_REGISTER)] {
            result if result > -4096i64 as u64 => Err(Errno::from_raw(-(result as i32))),
            result => Ok(result),
        }
    }

    /// Gives `work` the address of a page of zeros in the process, which is unmapped afterwards.
    pub fn with_scratch_page<T>(
        &mut self,
        work: impl FnOnce(&mut Self, Addr) -> io::Result<T>,
    ) -> io::Result<T> {
        let (len, protection) = (crate::sys::page_size() as u64, (libc::PROT_READ | libc::PROT_WRITE) as u64);
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let page = self.syscall(libc::SYS_mmap, &[0, len, protection, flags, u64::MAX, 0])?;
        let result = work(self, Addr::new(page));
        self.syscall(libc::SYS_munmap, &[page, len])?;
        result
    }

    /// Writes to the thread's memory, whatever the permissions of the mapping.
    pub fn write(&self, addr: Addr, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, addr.get())
    }

    /// Gives the thread back, and erases the stub. The thread is left stopped in signal delivery, which is
    /// where the kernel restarts a syscall that was interrupted.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        ptrace::interrupt(self.tid.0)?;
        self.run_until(Resume::Continue, Status::is_event_stop)?;
        ptrace::set_signal_mask(self.tid.0, self.mask)?;
        registers::write_general_words(self.tid, &self.saved)?;
        ptrace::stop_at_exit(self.tid.0, false)?;
        if self.was_stopped
            && let Some(pid) = procfs::pid_of(self.tid)
        {
            ptrace::signal_process(pid.0, libc::SIGSTOP)?;
        }
        self.write(self.stub, &vec![0; self.stub_len])
    }
}
