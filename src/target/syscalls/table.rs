//! The one table of what each syscall does to its caller's memory.
//!
//! [`effect`] maps a syscall's number and arguments to the bytes that it writes, or to the way in which it
//! changes mappings. The table is an allow-list: a syscall, `ioctl` or `prctl` that it does not name is
//! [`SyscallEffect::Unknown`], and whoever asked must assume the worst. The table reads no memory. Following
//! the pointers in an `iovec` or a `msghdr` is left to [`Footprint`](super::Footprint).
//!
//! The letters `a` to `f` stand for the six arguments, in the order of the syscall's manual page.

// The kernel's own names for the numbers begin with two underscores.
#![allow(non_upper_case_globals)]

use crate::sys::syscalls::Legacy;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl;

/// What a system call does to the memory of the process that makes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SyscallEffect {
    /// The syscall writes these outputs and nothing else, and it waits if a page is write-protected.
    Writes(Vec<SyscallOutput>),
    /// The syscall waits in the same way, but its arguments do not say where it writes.
    WritesAnywhere,
    /// The kernel changes this futex word, and fails with EFAULT if its page is write-protected.
    WritesFutex(u64),
    /// The syscall writes to a descriptor, which may be some process's `/proc/PID/mem`. Without an
    /// `offset` it writes at the descriptor's position.
    WritesFile { descriptor: i32, offset: Option<u64>, most_bytes: u64, outputs: Vec<SyscallOutput> },
    /// `process_vm_writev`, whose `output` is in the memory of process `pid`.
    WritesProcess { pid: i32, output: SyscallOutput },
    /// The syscall may discard, move or rearrange the pages of a range, as `MADV_DONTNEED` does.
    ChangesPages { addr: u64, len: u64 },
    /// The syscall maps or unmaps memory.
    Remaps(Remap),
    /// `clone` or `clone3`, which write as their flags say.
    Clones,
    /// The syscall replaces the program. The kernel marks the thread's robust mutexes as abandoned.
    Execs,
    /// `UFFDIO_REGISTER`, with the address of its argument. A mapping can have only one userfaultfd.
    RegistersUserfault(u64),
    /// The table does not list the syscall, so it may do anything.
    Unknown,
}

/// A syscall that changes the mappings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remap {
    /// `mmap`. With `MAP_FIXED` it replaces whatever is at `fixed_at`.
    Map { fixed_at: Option<u64>, len: u64, is_private_anonymous: bool },
    /// `munmap`.
    Unmap { addr: u64, len: u64 },
    /// `mremap`. With `MREMAP_FIXED` it replaces whatever is at `fixed_at`.
    Move { addr: u64, len: u64, new_len: u64, fixed_at: Option<u64> },
    /// `brk`, with the new end of the heap.
    SetBreak(u64),
}

/// Some bytes that a system call writes. An output at address 0 is one that the caller has left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyscallOutput {
    /// All these bytes, if the syscall's result is at least `least_result`.
    Whole { addr: u64, len: u64, least_result: i64 },
    /// As many elements of `unit` bytes as the result says, up to `capacity` elements.
    Counted { addr: u64, capacity: u64, unit: u64 },
    /// As many bytes as the result says, spread over `count` `iovec`s.
    Vectors { addr: u64, count: u64 },
    /// A buffer whose size the caller passes in a 32-bit word, which the kernel sets to the size used.
    SizedByWord { addr: u64, size_at: u64 },
    /// All that `recvmsg` fills in through a `msghdr`.
    Message { header: u64 },
    /// All that `recvmmsg` fills in through `count` `mmsghdr`s.
    Messages { headers: u64, count: u64 },
    /// The `revents` of `count` `pollfd`s.
    PollResults { addr: u64, count: u64 },
    /// Any part of these bytes, or none: the result does not tell.
    Possibly { addr: u64, len: u64 },
}

const INT: u64 = 4;
const LONG: u64 = 8;
const TIMESPEC: u64 = size_of::<__kernel_timespec>() as u64;
const TIMER: u64 = 2 * TIMESPEC;
const RUSAGE: u64 = size_of::<rusage>() as u64;
const SIGINFO: u64 = size_of::<siginfo_t>() as u64;
const STAT: u64 = size_of::<stat>() as u64;
const SIGSET: u64 = 8;
/// An upper bound for the bytes of one `writev`: the kernel moves less than 2 GiB in a syscall.
const LONGEST_WRITE: u64 = 1 << 31;
/// The bound for a structure whose size depends on a command or on the kernel's version.
const ANY_STRUCT: u64 = 512;

fn whole(addr: u64, len: u64) -> SyscallOutput {
    SyscallOutput::Whole { addr, len, least_result: 0 }
}

/// An output of a syscall whose result of 0 means that it had nothing to report.
fn if_positive(addr: u64, len: u64) -> SyscallOutput {
    SyscallOutput::Whole { addr, len, least_result: 1 }
}

fn bytes(addr: u64, capacity: u64) -> SyscallOutput {
    SyscallOutput::Counted { addr, capacity, unit: 1 }
}

fn possibly(addr: u64, len: u64) -> SyscallOutput {
    SyscallOutput::Possibly { addr, len }
}

/// An argument of type `int`, of whose register only the low half counts.
fn int(argument: u64) -> u64 {
    u64::from(argument as u32)
}

/// What the syscall with this native number does.
pub fn effect(number: i64, arguments: [u64; 6]) -> SyscallEffect {
    let Ok(number) = u32::try_from(number) else {
        // A tracer or a seccomp filter skips a syscall by giving it the number -1.
        return if number == -1 { SyscallEffect::Writes(Vec::new()) } else { SyscallEffect::Unknown };
    };
    if WRITE_NOTHING.contains(&number) {
        return SyscallEffect::Writes(Vec::new());
    }
    let outputs = file_outputs(number, arguments)
        .or_else(|| socket_outputs(number, arguments))
        .or_else(|| process_outputs(number, arguments))
        .or_else(|| time_and_signal_outputs(number, arguments))
        .or_else(|| legacy_outputs(number, arguments));
    outputs.map_or_else(|| special_effect(number, arguments), SyscallEffect::Writes)
}

/// The effects that are more than a list of outputs.
fn special_effect(number: u32, arguments: [u64; 6]) -> SyscallEffect {
    let [a, b, c, d, e, _] = arguments;
    let writes_file = |offset, most_bytes, outputs| SyscallEffect::WritesFile {
        descriptor: a as i32,
        offset,
        most_bytes,
        outputs,
    };
    match number {
        __NR_write => writes_file(None, c, Vec::new()),
        __NR_pwrite64 => writes_file(Some(d), c, Vec::new()),
        __NR_writev => writes_file(None, LONGEST_WRITE, Vec::new()),
        __NR_pwritev | __NR_pwritev2 => writes_file((d as i64 != -1).then_some(d), LONGEST_WRITE, Vec::new()),
        __NR_sendfile => writes_file(None, d, vec![possibly(c, LONG)]),
        __NR_process_vm_writev => SyscallEffect::WritesProcess {
            pid: a as i32,
            output: SyscallOutput::Vectors { addr: d, count: e },
        },
        __NR_futex => futex_effect(b as u32 & FUTEX_CMD_MASK as u32, a, e),
        __NR_ioctl if b as u32 == ioctl::UFFDIO_REGISTER => SyscallEffect::RegistersUserfault(c),
        __NR_io_uring_enter | __NR_io_submit | __NR_vmsplice => SyscallEffect::WritesAnywhere,
        __NR_madvise if HARMLESS_ADVICE.contains(&(c as u32)) => SyscallEffect::Writes(Vec::new()),
        __NR_madvise | __NR_mbind => SyscallEffect::ChangesPages { addr: a, len: b },
        __NR_mmap => SyscallEffect::Remaps(Remap::Map {
            fixed_at: (d as u32 & MAP_FIXED != 0).then_some(a),
            len: b,
            is_private_anonymous: d as u32 & (MAP_TYPE | MAP_ANONYMOUS) == MAP_PRIVATE | MAP_ANONYMOUS,
        }),
        __NR_munmap => SyscallEffect::Remaps(Remap::Unmap { addr: a, len: b }),
        __NR_mremap => {
            let fixed_at = (d as u32 & MREMAP_FIXED != 0).then_some(e);
            SyscallEffect::Remaps(Remap::Move { addr: a, len: b, new_len: c, fixed_at })
        }
        __NR_brk => SyscallEffect::Remaps(Remap::SetBreak(a)),
        __NR_shmat if c as i32 & libc::SHM_REMAP == 0 => SyscallEffect::Writes(Vec::new()),
        __NR_clone | __NR_clone3 => SyscallEffect::Clones,
        __NR_execve | __NR_execveat => SyscallEffect::Execs,
        // The registers still hold the arguments of the interrupted `poll`, `nanosleep` or `clock_nanosleep`.
        __NR_restart_syscall => {
            let poll_results = if b < 1 << 20 { b * size_of::<pollfd>() as u64 } else { 0 };
            SyscallEffect::Writes(vec![
                possibly(a, poll_results),
                possibly(b, TIMESPEC),
                possibly(d, TIMESPEC),
            ])
        }
        _ => SyscallEffect::Unknown,
    }
}

fn futex_effect(command: u32, first_word: u64, second_word: u64) -> SyscallEffect {
    match command {
        FUTEX_WAIT | FUTEX_WAKE | FUTEX_REQUEUE | FUTEX_CMP_REQUEUE | FUTEX_WAIT_BITSET
        | FUTEX_WAKE_BITSET => SyscallEffect::Writes(Vec::new()),
        FUTEX_LOCK_PI | FUTEX_LOCK_PI2 | FUTEX_TRYLOCK_PI | FUTEX_UNLOCK_PI => {
            SyscallEffect::WritesFutex(first_word)
        }
        FUTEX_WAKE_OP | FUTEX_WAIT_REQUEUE_PI | FUTEX_CMP_REQUEUE_PI => {
            SyscallEffect::WritesFutex(second_word)
        }
        _ => SyscallEffect::Unknown,
    }
}

fn file_outputs(number: u32, [a, b, c, d, e, _]: [u64; 6]) -> Option<Vec<SyscallOutput>> {
    let events = |addr, most| SyscallOutput::Counted {
        addr,
        capacity: int(most),
        unit: size_of::<epoll_event>() as u64,
    };
    Some(match number {
        __NR_read | __NR_pread64 => vec![bytes(b, c)],
        __NR_readv | __NR_preadv | __NR_preadv2 => vec![SyscallOutput::Vectors { addr: b, count: c }],
        __NR_getdents64 => vec![bytes(b, int(c))],
        __NR_readlinkat => vec![bytes(c, int(d))],
        __NR_getcwd | __NR_getrandom => vec![bytes(a, b)],
        __NR_getxattr | __NR_lgetxattr | __NR_fgetxattr => vec![bytes(c, d)],
        __NR_listxattr | __NR_llistxattr | __NR_flistxattr => vec![bytes(b, c)],
        __NR_fstat => vec![whole(b, STAT)],
        __NR_newfstatat => vec![whole(c, STAT)],
        __NR_statx => vec![whole(e, size_of::<statx>() as u64)],
        __NR_statfs | __NR_fstatfs => vec![whole(b, size_of::<statfs>() as u64)],
        __NR_splice | __NR_copy_file_range => vec![possibly(b, LONG), possibly(d, LONG)],
        __NR_pipe2 => vec![whole(a, 2 * INT)],
        __NR_name_to_handle_at => vec![possibly(c, ANY_STRUCT), possibly(d, LONG)],
        __NR_cachestat => vec![whole(c, 5 * LONG)],
        __NR_ppoll => vec![SyscallOutput::PollResults { addr: a, count: int(b) }, possibly(c, TIMESPEC)],
        __NR_pselect6 => {
            let set = |addr| whole(addr, int(a).div_ceil(64) * LONG);
            vec![set(b), set(c), set(d), possibly(e, TIMESPEC)]
        }
        __NR_epoll_pwait | __NR_epoll_pwait2 => vec![events(b, c)],
        __NR_fcntl => fcntl_outputs(b as u32, c)?,
        __NR_ioctl => ioctl_outputs(b as u32, c)?,
        __NR_io_setup => vec![whole(b, LONG)],
        __NR_io_getevents | __NR_io_pgetevents => {
            vec![SyscallOutput::Counted { addr: d, capacity: c, unit: 4 * LONG }]
        }
        __NR_io_uring_setup => vec![whole(b, 120)],
        // Registering buffers (0, 15 and 16) pins their pages for writing, and writes nothing.
        __NR_io_uring_register if matches!(b as u32, 0 | 15 | 16) => Vec::new(),
        __NR_io_uring_register => vec![possibly(c, ANY_STRUCT + int(d).min(256) * LONG)],
        _ => return None,
    })
}

fn fcntl_outputs(command: u32, argument: u64) -> Option<Vec<SyscallOutput>> {
    Some(match command {
        F_DUPFD | F_DUPFD_CLOEXEC | F_GETFD | F_SETFD | F_GETFL | F_SETFL | F_SETLK | F_SETLKW
        | F_OFD_SETLK | F_OFD_SETLKW | F_SETOWN | F_GETOWN | F_SETOWN_EX | F_SETSIG | F_GETSIG
        | F_SETLEASE | F_GETLEASE | F_NOTIFY | F_SETPIPE_SZ | F_GETPIPE_SZ | F_ADD_SEALS | F_GET_SEALS
        | F_SET_RW_HINT => Vec::new(),
        F_GETLK | F_OFD_GETLK => vec![whole(argument, size_of::<flock>() as u64)],
        F_GETOWN_EX | F_GET_RW_HINT => vec![whole(argument, LONG)],
        _ => return None,
    })
}

/// Only the requests of terminals, sockets and plain files are known. A driver can do anything.
fn ioctl_outputs(request: u32, argument: u64) -> Option<Vec<SyscallOutput>> {
    use ioctl::*;
    Some(match request {
        FIONBIO | FIOCLEX | FIONCLEX | FIOASYNC | FICLONE | TCSETS | TCSETSW | TCSETSF | TCSETS2
        | TCSETSW2 | TCSETSF2 | TCFLSH | TCXONC | TCSBRK | TIOCSWINSZ | TIOCSPGRP | TIOCSCTTY | TIOCNOTTY
        | TIOCSPTLCK | TIOCGPTPEER | TIOCPKT => Vec::new(),
        FIONREAD | TIOCOUTQ | TIOCGPGRP | TIOCGSID | TIOCGPTN | SIOCATMARK | BLKSSZGET => {
            vec![whole(argument, INT)]
        }
        TIOCGWINSZ | BLKGETSIZE64 => vec![whole(argument, LONG)],
        TCGETS => vec![whole(argument, size_of::<termios>() as u64)],
        TCGETS2 => vec![whole(argument, size_of::<termios2>() as u64)],
        SIOCGIFINDEX | SIOCGIFNAME | SIOCGIFFLAGS | SIOCGIFADDR | SIOCGIFNETMASK | SIOCGIFBRDADDR
        | SIOCGIFHWADDR | SIOCGIFMTU => vec![whole(argument, size_of::<libc::ifreq>() as u64)],
        _ => return None,
    })
}

fn socket_outputs(number: u32, [_, b, c, d, e, f]: [u64; 6]) -> Option<Vec<SyscallOutput>> {
    Some(match number {
        __NR_accept | __NR_accept4 | __NR_getsockname | __NR_getpeername => {
            vec![SyscallOutput::SizedByWord { addr: b, size_at: c }]
        }
        __NR_socketpair => vec![whole(d, 2 * INT)],
        __NR_getsockopt => vec![SyscallOutput::SizedByWord { addr: d, size_at: e }],
        __NR_recvfrom => {
            // With MSG_TRUNC, TCP counts bytes that it throws away.
            let data = if d as i32 & libc::MSG_TRUNC == 0 { bytes(b, c) } else { possibly(b, c) };
            vec![data, SyscallOutput::SizedByWord { addr: e, size_at: f }]
        }
        __NR_recvmsg => vec![SyscallOutput::Message { header: b }],
        __NR_recvmmsg => vec![SyscallOutput::Messages { headers: b, count: int(c) }, possibly(e, TIMESPEC)],
        __NR_sendmmsg => {
            let (size, offset) =
                (size_of::<libc::mmsghdr>() as u64, std::mem::offset_of!(libc::mmsghdr, msg_len));
            let sent_len = |index: u64| SyscallOutput::Whole {
                addr: b.wrapping_add(index * size + offset as u64),
                len: INT,
                least_result: index as i64 + 1,
            };
            (0..int(c).min(UIO_MAXIOV.into())).map(sent_len).collect()
        }
        __NR_mq_timedreceive => vec![bytes(b, c), whole(d, INT)],
        __NR_mq_getsetattr => vec![whole(c, 8 * LONG)],
        __NR_msgrcv => vec![whole(b, LONG), bytes(b.wrapping_add(LONG), c)],
        __NR_msgctl | __NR_shmctl => vec![possibly(c, ANY_STRUCT)],
        // GETALL writes a short for each of at most 32,000 semaphores.
        __NR_semctl => vec![possibly(d, if c as i32 == libc::GETALL { 64_000 } else { ANY_STRUCT })],
        _ => return None,
    })
}

fn process_outputs(number: u32, [a, b, c, d, e, _]: [u64; 6]) -> Option<Vec<SyscallOutput>> {
    Some(match number {
        __NR_wait4 => vec![if_positive(b, INT), if_positive(d, RUSAGE)],
        // Only the signal, error and code, and then the pid, uid and status are filled in.
        __NR_waitid if c == 0 => vec![possibly(e, RUSAGE)],
        __NR_waitid => vec![whole(c, 3 * INT), whole(c.wrapping_add(16), 3 * INT), possibly(e, RUSAGE)],
        __NR_getrusage => vec![whole(b, RUSAGE)],
        __NR_getrlimit => vec![whole(b, 2 * LONG)],
        __NR_prlimit64 => vec![whole(d, 2 * LONG)],
        __NR_uname => vec![whole(a, size_of::<libc::utsname>() as u64)],
        __NR_sysinfo => vec![whole(a, size_of::<libc::sysinfo>() as u64)],
        __NR_getresuid | __NR_getresgid => vec![whole(a, INT), whole(b, INT), whole(c, INT)],
        __NR_getgroups => vec![SyscallOutput::Counted { addr: b, capacity: int(a), unit: INT }],
        __NR_capget => vec![possibly(a, INT), possibly(b, 6 * INT)],
        __NR_getcpu => vec![whole(a, INT), whole(b, INT)],
        __NR_sched_getaffinity => vec![bytes(c, int(b))],
        __NR_sched_getparam => vec![whole(b, INT)],
        __NR_sched_getattr => vec![possibly(b, int(c))],
        __NR_sched_rr_get_interval => vec![whole(b, TIMESPEC)],
        __NR_get_robust_list => vec![whole(b, LONG), whole(c, LONG)],
        __NR_get_mempolicy => vec![whole(a, INT), possibly(b, c.div_ceil(64) * LONG)],
        __NR_mincore => vec![whole(c, b.div_ceil(crate::sys::page_size() as u64))],
        __NR_process_vm_readv => vec![SyscallOutput::Vectors { addr: b, count: c }],
        __NR_rseq => vec![possibly(a, int(b))],
        __NR_syslog => vec![possibly(b, int(c))],
        __NR_prctl => prctl_outputs(a as i32, b)?,
        _ => return None,
    })
}

fn prctl_outputs(option: i32, argument: u64) -> Option<Vec<SyscallOutput>> {
    use libc::*;
    const NAME_LEN: u64 = 16;
    Some(match option {
        PR_SET_PDEATHSIG
        | PR_GET_DUMPABLE
        | PR_SET_DUMPABLE
        | PR_GET_KEEPCAPS
        | PR_SET_KEEPCAPS
        | PR_SET_NAME
        | PR_GET_SECCOMP
        | PR_SET_SECCOMP
        | PR_CAPBSET_READ
        | PR_CAPBSET_DROP
        | PR_GET_SECUREBITS
        | PR_SET_SECUREBITS
        | PR_SET_TIMERSLACK
        | PR_GET_TIMERSLACK
        | PR_SET_CHILD_SUBREAPER
        | PR_SET_PTRACER
        | PR_SET_NO_NEW_PRIVS
        | PR_GET_NO_NEW_PRIVS
        | PR_SET_THP_DISABLE
        | PR_GET_THP_DISABLE
        | PR_CAP_AMBIENT
        | PR_SET_VMA => Vec::new(),
        PR_GET_PDEATHSIG | PR_GET_CHILD_SUBREAPER => vec![whole(argument, INT)],
        PR_GET_NAME => vec![whole(argument, NAME_LEN)],
        PR_GET_TID_ADDRESS => vec![whole(argument, LONG)],
        _ => return None,
    })
}

fn time_and_signal_outputs(number: u32, [a, b, c, d, ..]: [u64; 6]) -> Option<Vec<SyscallOutput>> {
    Some(match number {
        __NR_clock_gettime | __NR_clock_getres => vec![whole(b, TIMESPEC)],
        __NR_gettimeofday => vec![whole(a, TIMESPEC), whole(b, 2 * INT)],
        __NR_times => vec![whole(a, 4 * LONG)],
        __NR_adjtimex => vec![possibly(a, size_of::<libc::timex>() as u64)],
        __NR_clock_adjtime => vec![possibly(b, size_of::<libc::timex>() as u64)],
        // The time that is left is written only if a signal ends the sleep.
        __NR_nanosleep => vec![possibly(b, TIMESPEC)],
        __NR_clock_nanosleep => vec![possibly(d, TIMESPEC)],
        __NR_getitimer | __NR_timer_gettime | __NR_timerfd_gettime => vec![whole(b, TIMER)],
        __NR_setitimer => vec![whole(c, TIMER)],
        __NR_timer_settime | __NR_timerfd_settime => vec![whole(d, TIMER)],
        __NR_timer_create => vec![whole(c, INT)],
        __NR_rt_sigaction => vec![whole(c, 3 * LONG + SIGSET)],
        __NR_rt_sigprocmask => vec![whole(c, SIGSET)],
        __NR_rt_sigpending => vec![whole(a, b.min(SIGSET))],
        __NR_rt_sigtimedwait => vec![whole(b, SIGINFO)],
        __NR_sigaltstack => vec![whole(b, 3 * LONG)],
        _ => return None,
    })
}

/// The outputs of the older syscalls that only x86-64 has.
fn legacy_outputs(number: u32, arguments: [u64; 6]) -> Option<Vec<SyscallOutput>> {
    const ARCH_SET_GS: u64 = 0x1001;
    const ARCH_SET_FS: u64 = 0x1002;
    let [a, b, c, ..] = arguments;
    Some(match Legacy::of(number)? {
        Legacy::Like(modern) => file_outputs(modern, arguments)?,
        Legacy::Poll => vec![SyscallOutput::PollResults { addr: a, count: int(b) }],
        Legacy::ReadLink => vec![bytes(b, int(c))],
        Legacy::Time => vec![whole(a, LONG)],
        Legacy::ArchPrctl if a != ARCH_SET_GS && a != ARCH_SET_FS => vec![possibly(b, LONG)],
        Legacy::ArchPrctl | Legacy::WritesNothing => Vec::new(),
    })
}

/// The syscalls that write nothing in their caller's memory. `mlock` is among them: it faults pages in as if
/// to write them, but changes no byte.
#[rustfmt::skip]
const WRITE_NOTHING: &[u32] = &[
    // Files
    __NR_openat, __NR_openat2, __NR_close, __NR_close_range, __NR_lseek, __NR_dup, __NR_dup3, __NR_fsync,
    __NR_fdatasync, __NR_sync, __NR_syncfs, __NR_sync_file_range, __NR_truncate, __NR_ftruncate, __NR_fallocate,
    __NR_fadvise64, __NR_readahead, __NR_flock, __NR_faccessat, __NR_faccessat2, __NR_chdir, __NR_fchdir,
    __NR_chroot, __NR_mkdirat, __NR_mknodat, __NR_unlinkat, __NR_renameat, __NR_renameat2, __NR_linkat,
    __NR_symlinkat, __NR_fchmod, __NR_fchmodat, __NR_fchmodat2, __NR_fchown, __NR_fchownat, __NR_utimensat,
    __NR_umask, __NR_setxattr, __NR_lsetxattr, __NR_fsetxattr, __NR_removexattr, __NR_lremovexattr,
    __NR_fremovexattr, __NR_tee, __NR_memfd_create, __NR_open_by_handle_at, __NR_mount, __NR_umount2,
    __NR_pivot_root, __NR_io_destroy,
    // Events
    __NR_epoll_create1, __NR_epoll_ctl, __NR_eventfd2, __NR_signalfd4, __NR_timerfd_create, __NR_inotify_init1,
    __NR_inotify_add_watch, __NR_inotify_rm_watch, __NR_fanotify_init, __NR_fanotify_mark, __NR_userfaultfd,
    // Sockets and System V
    __NR_socket, __NR_connect, __NR_bind, __NR_listen, __NR_shutdown, __NR_sendto, __NR_sendmsg, __NR_setsockopt,
    __NR_mq_open, __NR_mq_unlink, __NR_mq_timedsend, __NR_mq_notify, __NR_msgget, __NR_msgsnd, __NR_semget,
    __NR_semop, __NR_semtimedop, __NR_shmget, __NR_shmdt,
    // Memory
    __NR_mprotect, __NR_pkey_mprotect, __NR_pkey_alloc, __NR_pkey_free, __NR_msync, __NR_mlock, __NR_mlock2,
    __NR_munlock, __NR_mlockall, __NR_munlockall, __NR_set_mempolicy, __NR_membarrier, __NR_mseal,
    // Processes and threads
    __NR_exit, __NR_exit_group, __NR_getpid, __NR_getppid, __NR_gettid, __NR_getuid, __NR_geteuid, __NR_getgid,
    __NR_getegid, __NR_getpgid, __NR_getsid, __NR_setpgid, __NR_setsid, __NR_setuid, __NR_setgid, __NR_setreuid,
    __NR_setregid, __NR_setresuid, __NR_setresgid, __NR_setfsuid, __NR_setfsgid, __NR_setgroups, __NR_capset,
    __NR_setrlimit, __NR_getpriority, __NR_setpriority, __NR_ioprio_get, __NR_ioprio_set, __NR_personality,
    __NR_sched_yield, __NR_sched_setaffinity, __NR_sched_setparam, __NR_sched_setscheduler,
    __NR_sched_getscheduler, __NR_sched_get_priority_max, __NR_sched_get_priority_min, __NR_set_tid_address,
    __NR_set_robust_list, __NR_futex_waitv, __NR_futex_wait, __NR_futex_wake, __NR_futex_requeue, __NR_unshare,
    __NR_setns, __NR_kcmp, __NR_pidfd_open, __NR_pidfd_getfd, __NR_sethostname, __NR_setdomainname,
    __NR_landlock_create_ruleset, __NR_landlock_add_rule, __NR_landlock_restrict_self,
    // Signals and timers
    __NR_kill, __NR_tkill, __NR_tgkill, __NR_rt_sigqueueinfo, __NR_rt_tgsigqueueinfo, __NR_pidfd_send_signal,
    __NR_rt_sigsuspend, __NR_rt_sigreturn, __NR_timer_delete, __NR_timer_getoverrun, __NR_clock_settime,
    __NR_settimeofday,
];

/// The advice of `madvise` that changes no byte and no page's protection. `MADV_POPULATE_WRITE` faults pages
/// in as `mlock` does.
#[rustfmt::skip]
const HARMLESS_ADVICE: &[u32] = &[
    MADV_NORMAL, MADV_RANDOM, MADV_SEQUENTIAL, MADV_WILLNEED, MADV_DONTFORK, MADV_DOFORK, MADV_MERGEABLE,
    MADV_HUGEPAGE, MADV_NOHUGEPAGE, MADV_DONTDUMP, MADV_DODUMP, MADV_WIPEONFORK, MADV_KEEPONFORK,
    MADV_POPULATE_READ, MADV_POPULATE_WRITE,
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_futex_commands_that_write_have_a_word() {
        let futex = |command: u32| effect(libc::SYS_futex, [0x10, command.into(), 0, 0, 0x20, 0]);
        assert_eq!(futex(FUTEX_LOCK_PI | FUTEX_PRIVATE_FLAG), SyscallEffect::WritesFutex(0x10));
        assert_eq!(futex(FUTEX_WAKE_OP), SyscallEffect::WritesFutex(0x20));
        assert_eq!(futex(FUTEX_WAIT), SyscallEffect::Writes(Vec::new()));
    }

    #[test]
    fn what_the_table_does_not_name_is_unknown() {
        const KVM_RUN: u64 = 0xae80;
        for (number, command) in
            [(9999, 0), (libc::SYS_ioctl, KVM_RUN), (libc::SYS_futex, 77), (libc::SYS_fcntl, 7777)]
        {
            assert_eq!(effect(number, [3, command, 0, 0, 0, 0]), SyscallEffect::Unknown, "{number}");
        }
    }
}
