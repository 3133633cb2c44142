//! Has a stopped thread make system calls for tripline, and puts it back as it was.
//!
//! The calls are made from a stub in the unused end of an executable mapping. The stub goes on to
//! restore the thread, so that the thread survives if tripline dies at any point. No call is made that a seccomp
//! filter or syscall user dispatch might answer with a signal.

use super::procfs::{self, Mapping};
use super::thread;
use crate::arch;
use crate::model::{Addr, Tid};
use crate::sys::ptrace::{self, GENERAL_REGISTERS, Resume, SignalInfo, Status};
use nix::errno::Errno;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub struct Remote {
    tid: Tid,
    memory: File,
    saved: [u64; arch::GENERAL_WORDS],
    mask: u64,
    stub: Addr,
    stub_len: usize,
    seccomp: Seccomp,
    /// The signal that it was stopped for. Passed on while it is blocked, it is queued again.
    signal: i32,
    /// Someone else's SIGSTOP came meanwhile, which cannot be blocked.
    was_stopped: bool,
    /// How the thread has ended, if it was killed meanwhile.
    pub(super) end: Option<Status>,
}

/// The start of `len` bytes that no code uses.
fn find_room(memory: &File, mappings: &[Mapping], len: usize) -> Option<Addr> {
    let mut code: Vec<_> = mappings.iter().filter(|it| it.executable && !it.writable && !it.shared).collect();
    code.sort_by_key(|mapping| mapping.path.as_os_str() != "[vdso]");
    code.into_iter().map(|mapping| mapping.range.end() - len as u64).find(|addr| {
        // Zeros just before it too, so that it is not the end of an instruction or a table.
        let mut bytes = vec![1; len + 32];
        memory.read_exact_at(&mut bytes, addr.get() - 32).is_ok() && bytes.iter().all(|&byte| byte == 0)
    })
}

/// How tripline knows that a thread's seccomp filters will not kill it for a call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Seccomp {
    /// The thread has no filter, or its filters are suspended.
    Off,
    /// The thread has exactly tripline's own filters, so each call is first tried against those.
    SameFilters,
}

/// Filters are inherited and can only be added to. So a thread that descends from tripline and has as many
/// filters has the same ones. Of any other thread the number proves nothing.
fn get_past_seccomp(tid: Tid, is_descendant: bool) -> io::Result<Seccomp> {
    let filters = procfs::status(tid, "Seccomp_filters");
    if procfs::status(tid, "Seccomp").is_none_or(|mode| mode == "0") || ptrace::suspend_seccomp(tid.0).is_ok()
    {
        Ok(Seccomp::Off)
    } else if is_descendant
        && filters.as_ref().is_some_and(|count| count != "0")
        && filters == procfs::own_status("Seccomp_filters")
    {
        Ok(Seccomp::SameFilters)
    } else {
        Err(io::Error::other(
            "its seccomp filter could kill it for that, and suspending one takes CAP_SYS_ADMIN and a tripline \
             that has no filter itself",
        ))
    }
}

fn dispatch_refusal() -> io::Error {
    io::Error::other("it uses syscall user dispatch, which would answer tripline's calls with SIGSYS")
}

impl Remote {
    /// `tid` must be stopped on its way to a signal, and not inside a system call.
    pub(super) fn begin(tid: Tid, signal: i32, is_descendant: bool) -> io::Result<Self> {
        if ptrace::dispatches_syscalls(tid.0) == Some(true) {
            return Err(dispatch_refusal());
        }
        let memory = File::options().read(true).write(true).open(format!("/proc/{tid}/mem"))?;
        let (saved, mask) = (thread::general_words(tid).ok_or(Errno::ESRCH)?, ptrace::signal_mask(tid.0)?);
        let code = arch::call_stub(&saved, mask);
        let stub = find_room(&memory, &procfs::mappings(tid)?, code.len())
            .ok_or_else(|| io::Error::other("its code has no unused bytes to make a call from"))?;
        let seccomp = get_past_seccomp(tid, is_descendant)?;
        // Setting the options ends the suspension of the filters.
        memory.write_all_at(&code, stub.get()).inspect_err(|_| _ = ptrace::stop_at_exit(tid.0, false))?;
        let remote = Self {
            tid,
            memory,
            saved,
            mask,
            stub,
            stub_len: code.len(),
            seccomp,
            signal,
            was_stopped: false,
            end: None,
        };
        remote.prepare(libc::SYS_gettid, &[])?;
        ptrace::set_signal_mask(tid.0, u64::MAX)?;
        Ok(remote)
    }

    /// Finds out whether syscall user dispatch takes the stub's calls, where the kernel does not tell.
    ///
    /// A dispatched call is not made, and raises a SIGSYS that the tracer can discard. That signal must not
    /// be blocked for the test, or the kernel would reset its handler.
    pub(super) fn check_dispatch(&mut self) -> io::Result<()> {
        const SYS_USER_DISPATCH: i32 = 2;
        if ptrace::dispatches_syscalls(self.tid.0).is_some() {
            return Ok(());
        }
        if self.signal == libc::SIGSYS {
            return Err(io::Error::other("its thread was about to take a SIGSYS"));
        }
        ptrace::set_signal_mask(self.tid.0, !(1 << (libc::SIGSYS - 1)))?;
        let outcome = self.call(libc::SYS_gettid, &[]);
        ptrace::set_signal_mask(self.tid.0, u64::MAX)?;
        match ptrace::signal_info(self.tid.0) {
            Ok(SignalInfo { signal: libc::SIGSYS, code: SYS_USER_DISPATCH, .. }) => Err(dispatch_refusal()),
            // Someone has sent this one. Passed on while it is blocked, it is queued again.
            Ok(SignalInfo { signal: libc::SIGSYS, .. }) => {
                self.signal = libc::SIGSYS;
                Err(io::Error::other("its thread was about to take a SIGSYS"))
            }
            _ => Ok(outcome.map(drop)?),
        }
    }

    fn prepare(&self, number: i64, arguments: &[u64]) -> nix::Result<()> {
        let words = arch::call_registers(&self.saved, self.stub, number, arguments);
        ptrace::write_registers(self.tid.0, GENERAL_REGISTERS, &words)
    }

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

    pub fn call(&mut self, number: i64, arguments: &[u64]) -> nix::Result<u64> {
        if self.seccomp == Seccomp::SameFilters && !crate::sys::seccomp::survives(number, arguments) {
            return Err(Errno::EPERM);
        }
        self.prepare(number, arguments)?;
        for _entry_and_exit in 0..2 {
            self.run_until(Resume::ToSyscall, |status| status == Status::Syscall)?;
        }
        let registers = thread::registers(self.tid).ok_or(Errno::ESRCH)?;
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
        let page = self.call(libc::SYS_mmap, &[0, len, protection, flags, u64::MAX, 0])?;
        let result = work(self, Addr::new(page));
        self.call(libc::SYS_munmap, &[page, len])?;
        result
    }

    pub fn write(&self, addr: Addr, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, addr.get())
    }

    /// Leaves the thread where signals are taken, from where the kernel restarts a call that was interrupted.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        ptrace::interrupt(self.tid.0)?;
        self.run_until(Resume::Continue, |it| {
            matches!(it, Status::Event { event: libc::PTRACE_EVENT_STOP, .. })
        })?;
        ptrace::set_signal_mask(self.tid.0, self.mask)?;
        ptrace::write_registers(self.tid.0, GENERAL_REGISTERS, &self.saved)?;
        ptrace::stop_at_exit(self.tid.0, false)?;
        if let Some(pid) = self.was_stopped.then(|| procfs::pid_of(self.tid)).flatten() {
            ptrace::signal_process(pid.0, libc::SIGSTOP)?;
        }
        self.write(self.stub, &vec![0; self.stub_len])
    }
}
