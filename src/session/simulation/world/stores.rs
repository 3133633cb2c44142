//! Writes to memory, with the faults and traps that they cause, and the true record of each.
//!
//! Each write has a value of its own, which is its number, so a report can be traced back to its write.

use super::World;
use super::calls::Life;
use super::space::{AFTER_STORE, PAGE, POINTER, PageState, STORE, page_of};
use super::syscalls::SyscallKind;
use super::thread::{Excuse, Fault, Installed, Thread, Work};
use crate::arch;
use crate::model::{Access, Addr, Tid, Trap};
use crate::target::StopReason;

/// What has written a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Instruction,
    Syscall,
    /// A device, through a pinned page.
    Device,
    /// `MADV_DONTNEED`, which leaves zeros.
    Discard,
    /// A new mapping, which has zeros.
    Mapping,
}

/// A write to one word, as the test knows it to have happened.
#[derive(Clone, Debug)]
pub struct Store {
    pub time: u64,
    pub tid: Tid,
    /// The number of the address space.
    pub space: usize,
    pub addr: u64,
    pub old: u64,
    /// The store's number from 1, or 0 where the origin leaves zeros.
    pub value: u64,
    pub origin: Origin,
    /// Where the pointer led, unless another thread was just moving it.
    pub pointee: Option<u64>,
    /// The state of the block at `addr`, unless that was free.
    pub object: Option<Life>,
    pub excuse: Option<Excuse>,
    pub was_traced: bool,
    /// The write has got past protection that tripline had set.
    pub has_bypassed: bool,
    /// A debug register was on the word, and the write was of a kind that does not trap.
    pub has_evaded_slot: bool,
    /// A `read` into the same word was under way, as far as tripline knew.
    pub is_amid_read: bool,
    /// The writer was killed before it was next released, so tripline may never have seen its stop.
    pub is_orphaned: bool,
}

impl World {
    pub(super) fn begin_store(&mut self, tid: Tid, addr: u64) {
        let thread = self.thread(tid);
        thread.registers.pc = STORE;
        thread.set_register(arch::ARGUMENTS[0], addr);
        thread.work = Some(Work::Store(addr));
        self.try_store(tid, addr);
    }

    /// Runs the store instruction, unless its page is protected.
    pub(super) fn try_store(&mut self, tid: Tid, addr: u64) {
        if self.faults_at(tid, addr) {
            return;
        }
        let value = self.write(tid, addr, Origin::Instruction);
        let thread = self.thread(tid);
        thread.set_register(arch::ARGUMENTS[1], value);
        (thread.work, thread.registers.pc) = (None, AFTER_STORE);
        if thread.fence == Some((Addr::new(AFTER_STORE), Access::Execute)) {
            self.stop(tid, StopReason::Held);
        }
        self.trap_on_word(tid, addr, value);
    }

    /// Makes the thread wait if `addr` is protected, and returns whether it does.
    pub(super) fn faults_at(&mut self, tid: Tid, addr: u64) -> bool {
        let thread = self.thread(tid);
        thread.fault = thread.space.is_protected(addr).then_some(Fault { addr, is_read: false });
        thread.fault.is_some()
    }

    /// Changes a word and records that. Returns the new value.
    pub(super) fn write(&mut self, tid: Tid, addr: u64, origin: Origin) -> u64 {
        let (index, thread) = (self.stores.len(), &self.threads[&tid]);
        let is_moving = self.siblings(tid).any(|other| other.since_release.has_moved_pointer);
        let (space, leaves_zeros) = (&thread.space, matches!(origin, Origin::Discard | Origin::Mapping));
        let store = Store {
            time: self.clock,
            tid,
            space: space.number,
            addr,
            old: space.word(addr),
            value: if leaves_zeros { 0 } else { index as u64 + 1 },
            origin,
            pointee: if is_moving { None } else { Some(space.word(POINTER)) },
            object: space.objects.borrow().get(&addr).copied(),
            excuse: thread.excuse,
            was_traced: thread.traced,
            has_bypassed: origin == Origin::Device || space.page_state(addr) == Some(PageState::Lost),
            has_evaded_slot: origin != Origin::Instruction
                && thread
                    .breakpoints
                    .iter()
                    .any(|installed| installed.breakpoint.slot.contains(Addr::new(addr))),
            is_amid_read: self
                .siblings(tid)
                .any(|other| other.syscalls.in_flight == Some(SyscallKind::Read(addr).syscall())),
            is_orphaned: false,
        };
        space.set_word(addr, store.value);
        self.stores.push(store);
        self.clock += 1;
        self.thread(tid).since_release.store = Some(index);
        self.stores[index].value
    }

    pub(super) fn zero_page(&mut self, tid: Tid, page: u64, origin: Origin) {
        for addr in self.thread(tid).space.words_in_use(page, page + PAGE) {
            self.write(tid, addr, origin);
        }
    }

    pub(super) fn repoint(&mut self, tid: Tid, pointee: u64) {
        self.thread(tid).space.set_word(POINTER, pointee);
        self.trap_on_word(tid, POINTER, pointee);
        let thread = self.thread(tid);
        thread.since_release.has_moved_pointer |= thread.is_stopped();
        // A move that tripline cannot see leaves every thread's watch on the old object.
        if let (Some(_), pid) = (thread.excuse, thread.pid) {
            for other in self.living(pid) {
                self.thread(other).excuse.get_or_insert(Excuse::Unarmed);
            }
        }
    }

    /// A hit's own value may be unknown, so the trap gives it as the number of the CPU too.
    fn trap_on_word(&mut self, tid: Tid, addr: u64, value: u64) {
        let trap = Trap { cpu: value as u32, memory: value.to_le_bytes()[..].into(), ..Trap::default() };
        self.trap(tid, addr, &trap);
    }

    /// Fires the thread's breakpoints at `addr`.
    pub(super) fn trap(&mut self, tid: Tid, addr: u64, trap: &Trap) {
        let (time_ns, pid) = (self.clock, self.thread(tid).pid);
        let mut breakpoints = self.thread(tid).breakpoints.clone();
        breakpoints.retain(|installed| installed.breakpoint.slot.contains(Addr::new(addr)));
        for Installed { id, holds, .. } in breakpoints {
            let trap = Trap { breakpoint: id, held: holds, time_ns, pid, tid, ..trap.clone() };
            if holds {
                self.thread(tid).fired.push(trap);
                self.stop(tid, StopReason::Held);
            } else if self.ring_room_lacking > 0 {
                self.ring_room_lacking -= 1;
                self.ring_losses.push(id);
                self.has_lost = true;
            } else {
                self.ring.push_back(Trap { after_loss: std::mem::take(&mut self.has_lost), ..trap });
            }
        }
    }

    /// Whether a write can get past the protection of `addr` now. That is ruled out while the page is open or a
    /// syscall is under way, because no comparison could tell that write from the one that is let through.
    fn can_bypass(&self, tid: Tid, addr: u64) -> bool {
        let is_in_syscall = |thread: &Thread| {
            thread.syscall().is_some()
                || thread.syscalls.queued.is_some()
                || thread.is_stopped() && thread.syscalls.reported.is_some()
        };
        self.threads[&tid].space.is_protected(addr) && !self.siblings(tid).any(is_in_syscall)
    }

    pub(super) fn write_pinned(&mut self, tid: Tid, addr: u64) {
        if self.can_bypass(tid, addr) {
            self.write(tid, addr, Origin::Device);
        }
    }

    pub(super) fn lose_protection(&mut self, tid: Tid, addr: u64) {
        if self.can_bypass(tid, addr) {
            self.thread(tid).space.pages.borrow_mut().insert(page_of(addr), PageState::Lost);
        }
    }
}
