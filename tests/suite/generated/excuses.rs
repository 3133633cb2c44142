//! Which stated gap or blind spot lets a write go without a hit. Each excuses only the writes that it speaks of.

use super::operations::Writer;
use super::report::Report;
use super::truth::{Cause, Truth, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excuse {
    /// The bytes were only compared. A difference that lasts must still be a change.
    ScanGap,
    /// The place was armed some time after an exec that was not traced.
    ExecGap,
    /// A blind spot says that system calls are not seen. A difference that lasts must still be a change.
    SyscallsUnseen,
    /// A gap says that a local is watched only for its own thread. Where that thread's system calls trap, the local is
    /// never compared.
    OtherThreadsUnseen,
    /// No store went through the watched address, so no debug register could fire. The manual gives that as a limit of
    /// every run. A difference that lasts must still be a change.
    NoStore,
    /// The same for a local, which is gone when its call returns, and so cannot be compared.
    NoStoreToLocal,
    /// A warning says that other memory has been mapped over the place.
    MappedOver,
}

impl Excuse {
    pub fn allows_lasting_difference(self) -> bool {
        matches!(self, Self::ExecGap | Self::MappedOver | Self::NoStoreToLocal | Self::OtherThreadsUnseen)
    }
}

pub fn excuse_for(write: &Write, truth: &Truth, report: &Report) -> Option<Excuse> {
    let has_registers = report.used("registers");
    let are_syscalls_unseen =
        report.has_blind_spot("Accesses by the kernel") || report.has_blind_spot("a system call's write");
    if report.has_gap("process") && !report.is_traced && is_before_arming(write, truth, report) {
        Some(Excuse::ExecGap)
    } else if report.is_mapped_over && ["map_over", "remap_over", "remap_away"].contains(&write.name) {
        Some(Excuse::MappedOver)
    } else if report.has_gap("scan") && report.used("scan") {
        Some(Excuse::ScanGap)
    } else if has_registers && write.writer == Writer::Syscall && are_syscalls_unseen {
        Some(Excuse::SyscallsUnseen)
    } else if has_registers && matches!(write.writer, Writer::Alias | Writer::Replacement) {
        Some(if truth.is_local(write.memory) { Excuse::NoStoreToLocal } else { Excuse::NoStore })
    } else if report.has_blind_spot("by other threads") && is_by_another_thread(write, truth) {
        Some(Excuse::OtherThreadsUnseen)
    } else {
        None
    }
}

/// Whether `write` came after an exec, and before its thread's first hit since then.
fn is_before_arming(write: &Write, truth: &Truth, report: &Report) -> bool {
    let is_earlier = |other: &&Write| {
        (other.memory, other.tid) == (write.memory, write.tid) && other.time.end < write.time.start
    };
    let is_hit = |other: &Write| report.hits.iter().any(|hit| hit.step == Some(other.step));
    truth.origin(write.memory) == Cause::Exec && !truth.writes.iter().filter(is_earlier).any(is_hit)
}

/// A call's first write is always by the thread that made the call.
fn is_by_another_thread(write: &Write, truth: &Truth) -> bool {
    truth.writes.iter().find(|first| first.memory == write.memory).is_some_and(|first| first.tid != write.tid)
}
