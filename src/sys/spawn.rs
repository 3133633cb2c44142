//! Starts things: a command that waits to be traced before it execs, a detached helper, a thread.

use nix::errno::Errno;
use nix::sys::personality::{self, Persona};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{ForkResult, Gid, Uid, fork, setgid, setgroups, setuid};
use std::ffi::CString;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::OnceLock;

const RAISED_LIMITS: [Resource; 2] = [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK];
static ORIGINAL_LIMITS: OnceLock<[Option<(u64, u64)>; 2]> = OnceLock::new();

/// Raises the soft limits on descriptors and locked memory to the hard ones, for this process only.
pub fn raise_limits() {
    ORIGINAL_LIMITS.get_or_init(|| {
        RAISED_LIMITS.map(|resource| {
            getrlimit(resource).ok().filter(|&(_, hard)| setrlimit(resource, hard, hard).is_ok())
        })
    });
}

/// Starts a thread for short, punctual work. Where this user may, it gets the highest priority:
/// a target with many busy threads would otherwise keep it waiting for a CPU just when it is needed.
pub fn urgent_thread(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let urgent = || {
        // SAFETY: takes integers only. On Linux, 0 means the calling thread alone.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
        work();
    };
    std::thread::Builder::new().spawn(urgent).map(drop)
}

/// Whom a child runs as.
pub struct Account {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub environment: Vec<CString>,
}

impl Account {
    fn assume(&self) -> nix::Result<()> {
        if (self.uid, self.uid) == (Uid::current(), Uid::effective()) {
            return Ok(());
        }
        setgroups(&self.groups).and_then(|()| setgid(self.gid)).and_then(|()| setuid(self.uid))
    }
}

/// As `execvp` takes them.
fn pointers(strings: &[CString]) -> Vec<*const libc::c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

/// How a child differs from this process.
#[derive(Default)]
pub struct ChildSetup<'a> {
    /// Standard input, output and error.
    pub streams: [Option<BorrowedFd<'a>>; 3],
    pub no_aslr: bool,
    pub account: Option<&'a Account>,
    /// System calls that stop it for its tracer.
    pub reported_calls: &'a [i64],
}

/// What a child could not do.
pub enum ChildFailure {
    Exec(Errno),
    NoAslr(Errno),
    Account(Errno),
}

/// A forked child that has not called `exec` yet. It exits if this is dropped first.
pub struct GatedChild {
    pub pid: i32,
    gate: PipeWriter,
    failure: PipeReader,
}

impl GatedChild {
    pub fn fork(command: &[CString], setup: &ChildSetup) -> io::Result<Self> {
        let program = command.first().ok_or(io::ErrorKind::InvalidInput)?;
        let (arguments, environment) = (pointers(command), setup.account.map(|it| pointers(&it.environment)));
        let filter = super::seccomp::Filter::reporting(setup.reported_calls);
        let ((mut wait, gate), (failure, mut report)) = (io::pipe()?, io::pipe()?);
        // SAFETY: up to `exec` the child makes only system calls, and allocates nothing.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self { pid: child.as_raw(), gate, failure });
        }
        drop((gate, failure));
        super::signals::restore_original();
        for (resource, limits) in RAISED_LIMITS.iter().zip(ORIGINAL_LIMITS.get().into_iter().flatten()) {
            let _ = limits.map(|(soft, hard)| setrlimit(*resource, soft, hard));
        }
        // SAFETY: takes integers only. Under Yama it lets a gdb that tripline starts attach.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::getppid() as libc::c_ulong, 0, 0, 0) };
        let [input, output, errors] = setup.streams;
        let _ = input.map(nix::unistd::dup2_stdin);
        let _ = output.map(nix::unistd::dup2_stdout);
        let _ = errors.map(nix::unistd::dup2_stderr);
        let fix_layout = || personality::set(personality::get()? | Persona::ADDR_NO_RANDOMIZE);
        if wait.read_exact(&mut [0]).is_ok() {
            let (step, errno) = if let Some(Err(errno)) = setup.no_aslr.then(fix_layout) {
                (1, errno)
            } else if let Some(Err(errno)) = setup.account.map(Account::assume) {
                (2, errno)
            } else {
                // Without it the calls go unreported, and the command still runs.
                let _ = filter.as_ref().map(super::seccomp::Filter::install);
                // SAFETY: all point to NUL-terminated strings, and each list ends with a null.
                unsafe {
                    match &environment {
                        Some(variables) => {
                            libc::execvpe(program.as_ptr(), arguments.as_ptr(), variables.as_ptr())
                        }
                        None => libc::execvp(program.as_ptr(), arguments.as_ptr()),
                    }
                };
                (0, Errno::last())
            };
            let _ = report.write(&[step, errno as u8]);
        }
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(127) }
    }

    pub fn release(&mut self) -> io::Result<()> {
        self.gate.write_all(&[1])
    }

    /// Blocks until the child has called `exec` or ended.
    pub fn failure(mut self) -> Option<ChildFailure> {
        let mut bytes = [0; 2];
        self.failure.read_exact(&mut bytes).ok()?;
        let steps = [ChildFailure::Exec, ChildFailure::NoAslr, ChildFailure::Account];
        Some(steps.get(usize::from(bytes[0]))?(Errno::from_raw(bytes[1].into())))
    }
}

/// Whether this process's seccomp filters allow `restart_syscall`. A child tries, as a filter may kill for it.
pub fn may_call_restart_syscall() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    fn try_it(_: PipeReader) {
        // A process that is not dumpable leaves no core file.
        let _ = nix::sys::prctl::set_dumpable(false);
        // The child may have inherited the record of an interrupted call, which a sleep clears.
        std::thread::sleep(std::time::Duration::from_nanos(1));
        // SAFETY: neither call takes a pointer. With nothing to restart, the first fails with EINTR.
        unsafe {
            let result = Errno::result(libc::syscall(libc::SYS_restart_syscall));
            libc::_exit(i32::from(!matches!(result, Ok(_) | Err(Errno::EINTR))));
        }
    }
    *ANSWER.get_or_init(|| {
        let child = io::pipe().and_then(|(input, _)| fork_helper(input, try_it));
        child.is_ok_and(|pid| {
            super::ptrace::wait(pid, true) == Ok(Some((pid, super::ptrace::Status::Exited(0))))
        })
    })
}

/// Runs `job` in a child that has a session of its own and no descriptor but `input`.
pub fn fork_helper(input: PipeReader, job: fn(PipeReader)) -> io::Result<i32> {
    // SAFETY: the child uses only system calls and the allocator, which the C library keeps
    // usable across `fork`.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok(child.as_raw());
    }
    let _ = nix::unistd::setsid();
    let _ = nix::sys::signal::SigSet::all().thread_block();
    let kept = input.as_raw_fd();
    // SAFETY: the owners of the other descriptors are never used or dropped in this process.
    unsafe {
        for fd in 0..kept {
            libc::close(fd);
        }
        if libc::syscall(libc::SYS_close_range, i64::from(kept + 1), i64::from(i32::MAX), 0i64) != 0 {
            for fd in kept + 1..1024 {
                libc::close(fd);
            }
        }
    }
    job(input);
    // SAFETY: ends the child without running the parent's exit handlers.
    unsafe { libc::_exit(0) }
}
