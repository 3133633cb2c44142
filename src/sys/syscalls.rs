//! The few facts about syscalls that differ between processors.
//!
//! x86-64 keeps some older syscalls that newer processors lack, such as `open` and `poll`. This file only
//! recognizes their numbers. What each syscall does is in the table of `target::syscalls`.

// The kernel's own names for the numbers begin with two underscores.
#![allow(non_upper_case_globals)]

/// The index of the argument of `clone` that points to the child's thread ID.
pub const CLONE_CHILD_TID_ARGUMENT: usize = if cfg!(target_arch = "x86_64") { 3 } else { 4 };

/// `arch_prctl`, which sets the thread pointer, and `fork` and `vfork`. Only x86-64 has them.
pub const ARCH_PRCTL: Option<i64> = if cfg!(target_arch = "x86_64") { Some(158) } else { None };
pub const FORKS: &[i64] = if cfg!(target_arch = "x86_64") { &[57, 58] } else { &[] };

/// A syscall that only x86-64 has.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum Legacy {
    /// The syscall writes through the same arguments as the one with this number, which every processor has.
    Like(u32),
    Poll,
    ReadLink,
    Time,
    ArchPrctl,
    WritesNothing,
}

impl Legacy {
    #[cfg(target_arch = "x86_64")]
    pub fn of(number: u32) -> Option<Self> {
        use linux_raw_sys::general::*;
        Some(match number {
            __NR_stat | __NR_lstat => Self::Like(__NR_fstat),
            __NR_select => Self::Like(__NR_pselect6),
            __NR_epoll_wait => Self::Like(__NR_epoll_pwait),
            __NR_pipe => Self::Like(__NR_pipe2),
            __NR_getdents => Self::Like(__NR_getdents64),
            __NR_poll => Self::Poll,
            __NR_readlink => Self::ReadLink,
            __NR_time => Self::Time,
            __NR_arch_prctl => Self::ArchPrctl,
            __NR_open | __NR_creat | __NR_access | __NR_dup2 | __NR_pause | __NR_alarm | __NR_fork
            | __NR_vfork | __NR_rename | __NR_mkdir | __NR_rmdir | __NR_link | __NR_unlink | __NR_symlink
            | __NR_chmod | __NR_chown | __NR_lchown | __NR_mknod | __NR_getpgrp | __NR_utime
            | __NR_utimes | __NR_futimesat | __NR_epoll_create | __NR_inotify_init | __NR_signalfd
            | __NR_eventfd => Self::WritesNothing,
            _ => return None,
        })
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn of(_number: u32) -> Option<Self> {
        None
    }
}
