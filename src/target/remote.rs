//! Has a stopped thread make system calls for tripline, and puts it back as it was.
//!
//! The calls are made from a stub in the unused end of an executable mapping. The stub goes on to
//! restore the thread, so that the thread survives if tripline dies at any point.

use super::procfs::{self, Mapping};
use super::thread;
use crate::arch;
use crate::model::{Addr, Tid};
use crate::sys::ptrace::{self, GENERAL_REGISTERS, Resume, Status};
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

/// A filter that tripline shares with the target has let its own test of the calls through.
fn get_past_seccomp(tid: Tid) -> io::Result<()> {
    let filters = procfs::status(tid, "Seccomp_filters");
    if procfs::status(tid, "Seccomp").is_none_or(|mode| mode == "0")
        || ptrace::suspend_seccomp(tid.0).is_ok()
        || filters.as_deref() != Some("0") && filters == procfs::own_status("Seccomp_filters")
    {
        return Ok(());
    }
    Err(io::Error::other("its seccomp filter could kill it for that, and suspending one takes CAP_SYS_ADMIN"))
}

impl Remote {
    /// `tid` must be stopped on its way to a signal, and not inside a system call.
    pub(super) fn begin(tid: Tid, signal: i32) -> io::Result<Self> {
        let memory = File::options().read(true).write(true).open(format!("/proc/{tid}/mem"))?;
        let (saved, mask) = (thread::general_words(tid).ok_or(Errno::ESRCH)?, ptrace::signal_mask(tid.0)?);
        let code = arch::call_stub(&saved, mask);
        let stub = find_room(&memory, &procfs::mappings(tid)?, code.len())
            .ok_or_else(|| io::Error::other("its code has no unused bytes to make a call from"))?;
        get_past_seccomp(tid)?;
        memory.write_all_at(&code, stub.get())?;
        let remote = Self {
            tid,
            memory,
            saved,
            mask,
            stub,
            stub_len: code.len(),
            signal,
            was_stopped: false,
            end: None,
        };
        remote.prepare(libc::SYS_gettid, &[])?;
        ptrace::set_signal_mask(tid.0, u64::MAX)?;
        Ok(remote)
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
