//! Wraps `ptrace`, `waitpid` and the syscalls that send signals.
//!
//! The nix crate knows neither real-time signals nor `PTRACE_LISTEN`, so these wrappers use plain signal
//! numbers. Threads are attached with `PTRACE_SEIZE`. Apart from [`seize`] and [`interrupt`], a request needs
//! its thread to be stopped, and fails with ESRCH if it is not. Keeping track of that is left to the caller.

use nix::errno::Errno;

/// A register set, by its ELF note type.
pub type RegisterSet = u32;
pub const GENERAL_REGISTERS: RegisterSet = 1;
pub const FLOAT_REGISTERS: RegisterSet = 2;

/// A decoded status of `waitpid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The thread has exited with this code.
    Exited(i32),
    /// This signal has killed the thread.
    Killed(i32),
    /// This signal is about to be delivered. If the child is not traced, the signal has stopped it.
    Signal(i32),
    /// The thread is at a syscall's entry or exit, which [`syscall_stop`] tells apart.
    Syscall,
    /// The thread is at one of the `PTRACE_EVENT_*` stops.
    Event { event: i32, signal: i32 },
}

impl Status {
    /// Whether this is a `PTRACE_EVENT_STOP`: an interrupt, a new thread's first stop, or a group stop.
    pub fn is_event_stop(self) -> bool {
        matches!(self, Self::Event { event: libc::PTRACE_EVENT_STOP, .. })
    }

    /// Whether job control has stopped the thread.
    pub fn is_group_stop(self) -> bool {
        matches!(self, Self::Event { event: libc::PTRACE_EVENT_STOP, signal } if signal != libc::SIGTRAP)
    }
}

/// The parts of a `siginfo_t` that tripline uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct SignalInfo {
    pub signal: i32,
    /// `si_code`, which is positive if the kernel has raised the signal.
    pub code: i32,
    /// `si_addr`, which for a fault is the faulting address.
    pub addr: u64,
}

impl SignalInfo {
    /// If this is a SIGCHLD for a child that has ended: that child's pid in the receiver's pid namespace.
    pub fn ended_child(&self) -> Option<i32> {
        let has_ended = matches!(self.code, libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED);
        // `si_pid` lies where a fault has its address.
        if self.signal == libc::SIGCHLD && has_ended { Some(self.addr as i32) } else { None }
    }

    /// Whether this is a SIGSTOP that a perf event or a BPF program has sent for a breakpoint. Nothing else
    /// makes the kernel itself send that signal.
    pub fn is_breakpoint_stop(&self) -> bool {
        self.signal == libc::SIGSTOP && (self.code > 0 || self.code == libc::SI_SIGIO)
    }

    /// Whether this is the SIGTRAP of a debug register that was set through ptrace.
    pub fn is_debug_trap(&self) -> bool {
        self.signal == libc::SIGTRAP && self.code == libc::TRAP_HWBKPT
    }

    fn from_words(words: &[u64; 16]) -> Self {
        Self { signal: words[0] as i32, code: words[1] as i32, addr: words[2] }
    }
}

/// The requests that resume a stopped thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Resume {
    Continue = libc::PTRACE_CONT as isize,
    ToSyscall = libc::PTRACE_SYSCALL as isize,
    Step = libc::PTRACE_SINGLESTEP as isize,
    /// Leaves the thread in its group stop, and has the end of that stop reported.
    Listen = libc::PTRACE_LISTEN as isize,
    Detach = libc::PTRACE_DETACH as isize,
    /// `PTRACE_SYSEMU`: stops at the next syscall's entry, and never makes that syscall.
    Emulate = 31,
    /// `PTRACE_SYSEMU_SINGLESTEP`: the same, for one instruction at most.
    EmulateStep = 32,
}

/// # Safety
/// Where `request` treats `addr` or `data` as a pointer into this process, it must be valid for that.
pub(super) unsafe fn ptrace(request: i64, tid: i32, addr: usize, data: usize) -> nix::Result<i64> {
    // SAFETY: passed on to the caller.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, request, i64::from(tid), addr, data) })
}

/// Follows new threads, forks and execs, and marks syscall stops apart from a plain SIGTRAP.
const OPTIONS: i32 = libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACESYSGOOD;

/// Attaches to a thread without stopping it. The thread does not stop at its exit until [`stop_at_exit`].
pub fn seize(tid: i32) -> nix::Result<()> {
    // SAFETY: no pointer is involved.
    unsafe { ptrace(libc::PTRACE_SEIZE.into(), tid, 0, OPTIONS as usize) }.map(drop)
}

/// Sets the usual [`OPTIONS`] and `more`, in the place of those that the thread had.
fn set_options(tid: i32, more: i32) -> nix::Result<()> {
    // SAFETY: no pointer is involved.
    unsafe { ptrace(libc::PTRACE_SETOPTIONS.into(), tid, 0, (OPTIONS | more) as usize) }.map(drop)
}

/// Makes the thread stop at its exit. If it `is_disposable`, it also dies with tripline, and stops wherever a
/// seccomp filter asks for a tracer.
pub fn stop_at_exit(tid: i32, is_disposable: bool) -> nix::Result<()> {
    let more = if is_disposable { libc::PTRACE_O_EXITKILL | libc::PTRACE_O_TRACESECCOMP } else { 0 };
    set_options(tid, libc::PTRACE_O_TRACEEXIT | more)
}

/// Makes the kernel kill the thread, and the children that it forks, when tripline ends.
pub fn kill_at_own_exit(tid: i32) -> nix::Result<()> {
    set_options(tid, libc::PTRACE_O_EXITKILL)
}

/// Lets the thread's syscalls past its seccomp filters, until its options are next set.
pub fn suspend_seccomp(tid: i32) -> nix::Result<()> {
    set_options(tid, libc::PTRACE_O_SUSPEND_SECCOMP)
}

/// The thread's seccomp filters. Reading them takes CAP_SYS_ADMIN, and a tracer that has no filter itself.
pub fn seccomp_filters(tid: i32) -> Option<Vec<Vec<libc::sock_filter>>> {
    const GET_FILTER: i64 = 0x420c;
    let mut filters = Vec::new();
    loop {
        let mut steps = vec![libc::sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; libc::BPF_MAXINSNS as usize];
        // SAFETY: the kernel writes one filter, and none is longer than `steps`.
        match unsafe { ptrace(GET_FILTER, tid, filters.len(), steps.as_mut_ptr() as usize) } {
            Ok(len) => steps.truncate(len as usize),
            Err(Errno::ENOENT) => return Some(filters),
            Err(_) => return None,
        }
        filters.push(steps);
    }
}

/// The signals that the thread blocks. Bit 0 stands for signal 1.
pub fn signal_mask(tid: i32) -> nix::Result<u64> {
    let mut mask = 0u64;
    // SAFETY: the kernel writes 8 bytes through the pointer.
    unsafe { ptrace(libc::PTRACE_GETSIGMASK.into(), tid, 8, &raw mut mask as usize) }.map(|_| mask)
}

pub fn set_signal_mask(tid: i32, mask: u64) -> nix::Result<()> {
    // SAFETY: the kernel reads 8 bytes through the pointer.
    unsafe { ptrace(libc::PTRACE_SETSIGMASK.into(), tid, 8, &raw const mask as usize) }.map(drop)
}

/// Where in a syscall a thread is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyscallStop {
    Entry {
        number: i64,
        arguments: [u64; 6],
        /// False for a syscall through the 32-bit interface, such as `int 0x80`, which has other numbers.
        is_native: bool,
    },
    /// The result is a negated error number if the syscall has failed.
    Exit { result: i64 },
}

/// Decodes a syscall stop. Returns `None` if the thread is at another kind of stop, or has been killed.
pub fn syscall_stop(tid: i32) -> Option<SyscallStop> {
    const AUDIT_ARCH_64BIT: u64 = 0x8000_0000;
    let mut info = [0u64; 11];
    let (size, into) = (size_of_val(&info), info.as_mut_ptr() as usize);
    // SAFETY: the kernel writes at most `size` bytes of a `ptrace_syscall_info`.
    unsafe { ptrace(libc::PTRACE_GET_SYSCALL_INFO.into(), tid, size, into) }.ok()?;
    let [kind_and_arch, _pc, _sp, number_or_result, arguments @ .., _] = info;
    match kind_and_arch as u8 {
        libc::PTRACE_SYSCALL_INFO_ENTRY | libc::PTRACE_SYSCALL_INFO_SECCOMP => Some(SyscallStop::Entry {
            number: number_or_result as i64,
            arguments,
            is_native: kind_and_arch >> 32 & AUDIT_ARCH_64BIT != 0,
        }),
        libc::PTRACE_SYSCALL_INFO_EXIT => Some(SyscallStop::Exit { result: number_or_result as i64 }),
        _ => None,
    }
}

/// Whether the stop with this `status` is the end of a single step.
pub fn has_stepped(tid: i32, status: Status) -> bool {
    status == Status::Signal(libc::SIGTRAP)
        && signal_info(tid).is_ok_and(|info| info.code == libc::TRAP_TRACE || info.code == 0)
}

/// Whether a stopped thread has syscall user dispatch on. Kernels before 6.4 do not tell.
pub fn dispatches_syscalls(tid: i32) -> Option<bool> {
    const GET_SYSCALL_USER_DISPATCH_CONFIG: i64 = 0x4211;
    let mut config = [0u64; 4];
    let (size, into) = (size_of_val(&config), config.as_mut_ptr() as usize);
    // SAFETY: the kernel writes the `size` bytes of a `ptrace_sud_config`, whose first word is the mode.
    unsafe { ptrace(GET_SYSCALL_USER_DISPATCH_CONFIG, tid, size, into) }.ok()?;
    Some(config[0] != 0)
}

/// The address of the thread's `struct rseq`, if it has one. The kernel writes that after each preemption.
pub fn rseq_area(tid: i32) -> Option<u64> {
    const GET_RSEQ_CONFIGURATION: i64 = 0x420f;
    let mut area = 0u64;
    // SAFETY: the kernel writes at most 8 bytes, which are the first member of the answer.
    unsafe { ptrace(GET_RSEQ_CONFIGURATION, tid, 8, &raw mut area as usize) }.ok()?;
    if area == 0 { None } else { Some(area) }
}

pub fn interrupt(tid: i32) -> nix::Result<()> {
    // SAFETY: no pointer is involved.
    unsafe { ptrace(libc::PTRACE_INTERRUPT.into(), tid, 0, 0) }.map(drop)
}

pub fn resume(tid: i32, how: Resume, signal: i32) -> nix::Result<()> {
    // SAFETY: no pointer is involved.
    unsafe { ptrace(how as i64, tid, 0, signal as usize) }.map(drop)
}

/// The detail of a `PTRACE_EVENT_*` stop: a new child's ID, the former ID at an exec, or the exit status.
pub fn event_message(tid: i32) -> nix::Result<u64> {
    let mut message = 0u64;
    // SAFETY: the kernel writes one word through the pointer.
    unsafe { ptrace(libc::PTRACE_GETEVENTMSG.into(), tid, 0, &raw mut message as usize) }.map(|_| message)
}

/// The signal that the thread has stopped for.
pub fn signal_info(tid: i32) -> nix::Result<SignalInfo> {
    let mut words = [0u64; 16];
    // SAFETY: `words` has the 128 bytes of a `siginfo_t`.
    unsafe { ptrace(libc::PTRACE_GETSIGINFO.into(), tid, 0, words.as_mut_ptr() as usize) }?;
    Ok(SignalInfo::from_words(&words))
}

/// A queue of pending signals: a thread's own, or the one that its process shares.
#[derive(Clone, Copy)]
pub enum Queue {
    Thread = 0,
    Process = 1,
}

/// The signals in one of the thread's queues, which stay pending.
pub fn pending_signals(tid: i32, queue: Queue) -> Vec<SignalInfo> {
    let mut pending = Vec::new();
    loop {
        let mut batch = [[0u64; 16]; 32];
        let arguments = [pending.len() as u64, (batch.len() as u64) << 32 | queue as u64];
        let (arguments, into) = (arguments.as_ptr() as usize, batch.as_mut_ptr() as usize);
        // SAFETY: `arguments` is a `ptrace_peeksiginfo_args` that asks for as many entries as `batch` holds.
        let count =
            unsafe { ptrace(libc::PTRACE_PEEKSIGINFO.into(), tid, arguments, into) }.unwrap_or(0) as usize;
        pending.extend(batch[..count].iter().map(SignalInfo::from_words));
        if count < batch.len() {
            return pending;
        }
    }
}

/// Reads a register set into `words` and returns how many bytes it has.
pub fn read_registers(tid: i32, set: RegisterSet, words: &mut [u64]) -> nix::Result<usize> {
    let mut vector = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: size_of_val(words) };
    // SAFETY: the kernel writes at most `iov_len` bytes, and then the length.
    unsafe { ptrace(libc::PTRACE_GETREGSET.into(), tid, set as usize, &raw mut vector as usize) }?;
    Ok(vector.iov_len)
}

pub fn write_registers(tid: i32, set: RegisterSet, words: &[u64]) -> nix::Result<()> {
    let mut vector = libc::iovec { iov_base: words.as_ptr().cast_mut().cast(), iov_len: size_of_val(words) };
    // SAFETY: the kernel only reads `words`.
    unsafe { ptrace(libc::PTRACE_SETREGSET.into(), tid, set as usize, &raw mut vector as usize) }.map(drop)
}

/// Takes the next status of `tid`, or with -1 of any child or tracee of the calling thread. Without `block`,
/// returns `None` if there is none yet.
pub fn wait(tid: i32, block: bool) -> nix::Result<Option<(i32, Status)>> {
    wait_with(tid, libc::__WALL | libc::__WNOTHREAD | libc::WUNTRACED | if block { 0 } else { libc::WNOHANG })
}

/// Blocks until any child or tracee has a status. Returns `None` if a signal handler has run instead.
pub fn wait_interruptibly() -> nix::Result<Option<(i32, Status)>> {
    match wait_once(-1, libc::__WALL | libc::__WNOTHREAD) {
        Err(Errno::EINTR) => Ok(None),
        result => result,
    }
}

/// Takes the status of a dead thread that any thread of this process traces.
pub fn reap(tid: i32) -> Option<Status> {
    wait_with(tid, libc::__WALL | libc::WNOHANG).ok()?.map(|(_, status)| status)
}

fn wait_with(tid: i32, flags: i32) -> nix::Result<Option<(i32, Status)>> {
    loop {
        match wait_once(tid, flags) {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

fn wait_once(tid: i32, flags: i32) -> nix::Result<Option<(i32, Status)>> {
    let mut raw = 0;
    // SAFETY: the kernel writes one int through the pointer.
    let tid = Errno::result(unsafe { libc::waitpid(tid, &mut raw, flags) })?;
    if tid == 0 {
        return Ok(None);
    }
    let status = match (libc::WSTOPSIG(raw), raw >> 16) {
        _ if libc::WIFEXITED(raw) => Status::Exited(libc::WEXITSTATUS(raw)),
        _ if libc::WIFSIGNALED(raw) => Status::Killed(libc::WTERMSIG(raw)),
        (signal, 0) if signal == libc::SIGTRAP | 0x80 => Status::Syscall,
        (signal, 0) => Status::Signal(signal),
        (signal, event) => Status::Event { event, signal },
    };
    Ok(Some((tid, status)))
}

/// Sends a signal to one process. A pid that `kill` would take for a group of processes is refused.
pub fn signal_process(pid: i32, signal: i32) -> nix::Result<()> {
    if pid <= 0 {
        return Err(Errno::ESRCH);
    }
    // SAFETY: no pointer is involved.
    Errno::result(unsafe { libc::kill(pid, signal) }).map(drop)
}

pub fn signal_thread(pid: i32, tid: i32, signal: i32) -> nix::Result<()> {
    // SAFETY: no pointer is involved.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_tgkill, i64::from(pid), i64::from(tid), i64::from(signal))
    })
    .map(drop)
}

pub fn is_thread_of(pid: i32, tid: i32) -> bool {
    signal_thread(pid, tid, 0) != Err(Errno::ESRCH)
}

/// Whether two tasks share an address space, or `None` if the kernel lacks or refuses `kcmp`.
pub fn share_memory(a: i32, b: i32) -> Option<bool> {
    const KCMP_VM: i64 = 1;
    // SAFETY: no pointer is involved.
    let order = unsafe { libc::syscall(libc::SYS_kcmp, i64::from(a), i64::from(b), KCMP_VM, 0i64, 0i64) };
    if order < 0 { None } else { Some(order == 0) }
}
