//! Starts processes and threads: the command that is to be traced, detached helpers, and urgent threads.
//!
//! The command is forked as a [`GatedChild`], which waits on a pipe before it calls `exec`. The caller
//! attaches to it meanwhile, so that no instruction of the command runs unwatched. The child first undoes
//! tripline's own changes to signal dispositions and resource limits. Reaping any of these children is left
//! to the caller, except for the children that only test a syscall.

use super::ptrace::{self, Status};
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

/// Whether a command can be started without address space randomization. A container's seccomp filter may forbid that.
pub fn can_turn_aslr_off() -> bool {
    // The setting is the calling thread's, and only takes effect at an exec.
    let toggle =
        |own: Persona| personality::set(own | Persona::ADDR_NO_RANDOMIZE).and_then(|_| personality::set(own));
    personality::get().and_then(toggle).is_ok()
}

/// Raises the soft limits on descriptors and locked memory to the hard limits. A launched command gets the
/// original limits back.
pub fn raise_limits() {
    ORIGINAL_LIMITS.get_or_init(|| {
        RAISED_LIMITS.map(|resource| {
            getrlimit(resource).ok().filter(|&(_, hard)| setrlimit(resource, hard, hard).is_ok())
        })
    });
}

/// Starts a thread for short work that must be on time. The thread gets the highest priority if this user may
/// set that, because a target with many busy threads would otherwise keep it waiting for a CPU.
pub fn urgent_thread(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let urgent = || {
        // SAFETY: the syscall takes only integers. On Linux, 0 means the calling thread alone.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
        work();
    };
    std::thread::Builder::new().spawn(urgent).map(drop)
}

/// The user as whom a child runs, with the environment that the child gets.
pub struct UserAccount {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub environment: Vec<CString>,
}

impl UserAccount {
    /// Makes this process run as the user, unless it does so already.
    fn assume(&self) -> nix::Result<()> {
        if (self.uid, self.uid) == (Uid::current(), Uid::effective()) {
            return Ok(());
        }
        setgroups(&self.groups).and_then(|()| setgid(self.gid)).and_then(|()| setuid(self.uid))
    }
}

/// A null-terminated array of pointers to `strings`, as `execvp` takes.
fn pointers(strings: &[CString]) -> Vec<*const libc::c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

/// How a child differs from this process.
pub struct ChildSetup<'a> {
    /// Replacements for standard input, output and error. `None` inherits tripline's.
    pub streams: [Option<BorrowedFd<'a>>; 3],
    pub no_aslr: bool,
    pub account: Option<&'a UserAccount>,
}

/// The step at which a child failed before its command could run.
pub enum ChildFailure {
    Exec(Errno),
    NoAslr(Errno),
    Account(Errno),
}

/// A forked child that has not called `exec` yet. The child exits if this value is dropped before
/// [`release`](Self::release).
pub struct GatedChild {
    pub pid: i32,
    /// The child waits for one byte on this pipe.
    gate: PipeWriter,
    /// The child writes the failed step and its `errno` to this pipe. A successful `exec` closes it.
    failure: PipeReader,
}

impl GatedChild {
    pub fn fork(command: &[CString], setup: &ChildSetup) -> io::Result<Self> {
        let program = command.first().ok_or(io::ErrorKind::InvalidInput)?.as_ptr();
        let (arguments, environment) =
            (pointers(command), setup.account.map(|account| pointers(&account.environment)));
        let ((mut wait, gate), (failure, mut report)) = (io::pipe()?, io::pipe()?);
        // SAFETY: up to `exec` the child makes only syscalls, and allocates nothing.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self { pid: child.as_raw(), gate, failure });
        }
        drop((gate, failure));
        super::signals::restore_original();
        for (resource, limits) in RAISED_LIMITS.iter().zip(ORIGINAL_LIMITS.get().into_iter().flatten()) {
            let _ = limits.map(|(soft, hard)| setrlimit(*resource, soft, hard));
        }
        // SAFETY: the syscall takes only integers. Under Yama it lets a gdb that tripline starts
        // attach to the command.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::getppid() as libc::c_ulong, 0, 0, 0) };
        let [input, output, errors] = setup.streams;
        let _ = input.map(nix::unistd::dup2_stdin);
        let _ = output.map(nix::unistd::dup2_stdout);
        let _ = errors.map(nix::unistd::dup2_stderr);
        let fix_layout = || personality::set(personality::get()? | Persona::ADDR_NO_RANDOMIZE);
        if wait.read_exact(&mut [0]).is_ok() {
            let (step, errno) = if setup.no_aslr
                && let Err(errno) = fix_layout()
            {
                (1, errno)
            } else if let Some(Err(errno)) = setup.account.map(UserAccount::assume) {
                (2, errno)
            } else {
                // SAFETY: the pointers are to NUL-terminated strings, and each list ends with a null.
                unsafe {
                    match &environment {
                        Some(variables) => libc::execvpe(program, arguments.as_ptr(), variables.as_ptr()),
                        None => libc::execvp(program, arguments.as_ptr()),
                    }
                };
                (0, Errno::last())
            };
            let _ = report.write(&[step, errno as u8]);
        }
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(127) }
    }

    /// Lets the child go on to `exec`.
    pub fn release(&mut self) -> io::Result<()> {
        self.gate.write_all(&[1])
    }

    /// Blocks until the child has called `exec` or has ended, and returns the step that failed, if one did.
    pub fn failure(mut self) -> Option<ChildFailure> {
        let mut bytes = [0; 2];
        self.failure.read_exact(&mut bytes).ok()?;
        let steps = [ChildFailure::Exec, ChildFailure::NoAslr, ChildFailure::Account];
        Some(steps.get(usize::from(bytes[0]))?(Errno::from_raw(bytes[1].into())))
    }
}

/// Whether this process's seccomp filters allow `restart_syscall`. A child makes the test, because a filter
/// may kill the process that tries.
pub fn may_call_restart_syscall() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    fn try_restart(_: PipeReader) {
        // A process that is not dumpable leaves no core file.
        let _ = nix::sys::prctl::set_dumpable(false);
        // The child may have inherited the record of an interrupted syscall, which a sleep clears.
        std::thread::sleep(std::time::Duration::from_nanos(1));
        // SAFETY: neither syscall takes a pointer. With nothing to restart, the first fails with EINTR.
        unsafe {
            let result = Errno::result(libc::syscall(libc::SYS_restart_syscall));
            libc::_exit(i32::from(!matches!(result, Ok(_) | Err(Errno::EINTR))));
        }
    }
    *ANSWER.get_or_init(|| {
        let child = io::pipe().and_then(|(input, _)| fork_helper(input, try_restart));
        child.is_ok_and(exits_with_success)
    })
}

/// Reaps the child `pid`, and returns whether it exited with status 0.
pub(super) fn exits_with_success(pid: i32) -> bool {
    ptrace::wait(pid, true) == Ok(Some((pid, Status::Exited(0))))
}

/// Runs `job` in a child process, and returns the child's pid. The child has its own session, blocks all
/// signals, and has no descriptor but `input`, so that it outlives tripline and keeps none of tripline's
/// files open.
pub fn fork_helper(input: PipeReader, job: fn(PipeReader)) -> io::Result<i32> {
    fork_keeping(vec![input.as_raw_fd()], || {
        let _ = nix::unistd::setsid();
        job(input);
    })
}

/// Runs `job` in a child process that blocks all signals and has only the descriptors `kept`, and returns the
/// child's pid.
pub fn fork_keeping(mut kept: Vec<i32>, job: impl FnOnce()) -> io::Result<i32> {
    // SAFETY: the child uses only syscalls and the allocator, which the C library keeps
    // usable across `fork`.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok(child.as_raw());
    }
    let _ = nix::sys::signal::SigSet::all().thread_block();
    kept.sort_unstable();
    let last = kept.last().map_or(-1, |&last| last);
    // SAFETY: the owners of the other descriptors are never used or dropped in this process.
    unsafe {
        // `close_range` needs Linux 5.9.
        let has_range =
            libc::syscall(libc::SYS_close_range, i64::from(last + 1), i64::from(i32::MAX), 0i64) == 0;
        for fd in (0..if has_range { last } else { last.max(1024) }).filter(|fd| !kept.contains(fd)) {
            libc::close(fd);
        }
    }
    // A panic must not unwind into the frames that were copied from the parent.
    let has_panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job)).is_err();
    // SAFETY: ends the child without running the parent's exit handlers.
    unsafe { libc::_exit(has_panicked.into()) }
}

/// Starts a process that shares this one's memory and descriptors and only sleeps, and gives its pid to `work`.
/// The process is killed afterwards. Unlike a forked child, it has no `rseq` area and no robust list, so a fork of it
/// can have all its memory unmapped.
pub fn with_sleeping_twin<T>(work: impl FnOnce(i32) -> T) -> io::Result<T> {
    extern "C" fn sleep(_: *mut libc::c_void) -> i32 {
        // The limit ends a twin whose parent was killed before it could trace it.
        let limit = libc::timespec { tv_sec: 60, tv_nsec: 0 };
        // SAFETY: the kernel only reads `limit`.
        unsafe { libc::syscall(libc::SYS_nanosleep, &raw const limit, 0usize) as i32 }
    }
    let mut stack = vec![0u128; 4096];
    let (top, flags) = (stack.as_mut_ptr_range().end.cast(), libc::CLONE_VM | libc::CLONE_FILES);
    // The twin must run none of this process's signal handlers.
    let mask = nix::sys::signal::SigSet::all().thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_SETMASK)?;
    // SAFETY: the twin makes one syscall on its own stack, which is freed only after the twin has been reaped.
    let pid = Errno::result(unsafe { libc::clone(sleep, top, flags, std::ptr::null_mut()) });
    mask.thread_set_mask()?;
    let result = work(pid?);
    kill_and_reap(pid?);
    Ok(result)
}

/// Kills a child of the calling thread's that has only one thread, and waits until it is gone.
pub fn kill_and_reap(pid: i32) {
    let _ = ptrace::signal_process(pid, libc::SIGKILL);
    while !matches!(ptrace::wait(pid, true), Err(_) | Ok(Some((_, Status::Exited(_) | Status::Killed(_))))) {}
}
