//! What a program must work out for itself in a thread that has inherited its event.
//!
//! An inherited event has no cookie, and tripline has never looked at its thread. So the program must ask the kernel
//! for the thread's id, in tripline's pid namespace, and must find the end of its stack in `task_struct`.

use crate::arch;
use crate::model::Pid;
use crate::symbols::Btf;
use std::os::unix::fs::MetadataExt;

/// The kernel's `PROC_PID_INIT_INO`.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;

/// The facts about this machine that a program for inherited events is generated with.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct InheritedEvents {
    /// The device and inode of tripline's pid namespace, unless that is the first.
    pub pid_namespace: Option<(u64, u64)>,
    /// Where the thread pointer is in `struct task_struct`. A thread's stack ends just below it.
    pub thread_pointer: Option<i16>,
}

/// The device and inode of a process's pid namespace.
pub fn pid_namespace(process: impl std::fmt::Display) -> Option<(u64, u64)> {
    std::fs::metadata(format!("/proc/{process}/ns/pid")).ok().map(|file| (file.dev(), file.ino()))
}

fn own_pid_namespace() -> Option<(u64, u64)> {
    pid_namespace("self").filter(|&(_, inode)| inode != FIRST_PID_NAMESPACE)
}

/// Whether a program can number the threads of `pid` as tripline does. A program knows their numbers in the first
/// namespace and in their own, and in none between.
pub fn can_name_threads_of(pid: Pid) -> bool {
    own_pid_namespace().is_none_or(|own| pid_namespace(pid) == Some(own))
}

fn thread_pointer_offset() -> Option<i16> {
    let btf = Btf::parse(&std::fs::read("/sys/kernel/btf/vmlinux").ok()?, None).ok()?;
    let (mut ty, mut offset) = (btf.named_type(Some("struct"), "task_struct")?, 0);
    for name in arch::THREAD_POINTER_IN_TASK {
        let member = ty.visible_members().into_iter().find(|member| member.name == *name)?;
        offset += member.offset;
        ty = member.layout.ty;
    }
    offset.try_into().ok()
}

impl InheritedEvents {
    pub fn find() -> Self {
        Self { pid_namespace: own_pid_namespace(), thread_pointer: thread_pointer_offset() }
    }
}
