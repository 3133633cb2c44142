//! Calls of the two functions that make and free objects, and the uprobes and breakpoints that they fire.
//!
//! A call passes its entry and its return, and the thread can be stopped at each. An object is *live* only from the
//! end of the call that makes it to the start of the one that frees it.

use super::World;
use super::thread::Work;
use crate::arch;
use crate::model::{Addr, Census, Hook, Paired, Registers, Tid, Trap};
use crate::target::StopReason;

/// The address to which every call returns.
const CALLER: u64 = 0x6_0400;

/// A function of the allocator. As a number, it is its index in a watch's lifecycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Make,
    Free,
}

impl Function {
    pub fn addr(self) -> Addr {
        Addr::new(0x6_0200 + 0x100 * self as u64)
    }
}

/// The state of a block that is not free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// The object is being made or freed, so a write to it may or may not be reported.
    Changing,
    /// The object is live, and the call that has made it began at this time.
    Since(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    function: Function,
    block: u64,
    began_at: u64,
    /// The thread has passed the function's return, and not only its entry.
    has_returned: bool,
}

/// The state of the uprobes on one function.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Probe {
    #[default]
    Unset,
    Set,
    /// The program has replaced the code, and tripline has yet to notice.
    Overwritten,
    GivenUp,
}

/// One watch's uprobes in one process, with the words that their BPF programs go by.
#[derive(Default)]
pub struct Uprobes {
    /// The probes of each [`Function`].
    pub probes: [Probe; 2],
    pub census: Census,
    /// The kernel's own count of the objects.
    pub made: u64,
}

impl World {
    /// Calls `function` for `block`, if a correct program could do that now.
    pub(super) fn begin_call(&mut self, tid: Tid, function: Function, block: u64) {
        let space = self.thread(tid).space.clone();
        let life = space.objects.borrow().get(&block).copied();
        if !matches!((function, life), (Function::Make, None) | (Function::Free, Some(Life::Since(_)))) {
            return;
        }
        space.objects.borrow_mut().insert(block, Life::Changing);
        self.note_race_with_forks(tid, block);
        let call = Call { function, block, began_at: self.clock, has_returned: false };
        self.clock += 1;
        let thread = self.thread(tid);
        thread.work = Some(Work::Call(call));
        thread.registers = at_entry(thread.registers, call);
        space.set_word(arch::stack_pointer(&thread.registers).get(), CALLER);
        self.pass(tid, call);
    }

    /// Notes the call in each child that another thread has forked, and that tripline may not have heard of yet.
    fn note_race_with_forks(&self, tid: Tid, block: u64) {
        for child in self.siblings(tid).filter_map(|sibling| sibling.since_release.child.as_ref()) {
            child.raced_blocks.borrow_mut().push(block);
        }
    }

    /// Takes a call on from its entry to its return, or from there to its end.
    pub(super) fn continue_call(&mut self, tid: Tid, call: Call) {
        let thread = self.thread(tid);
        let sp = arch::stack_pointer(&thread.registers).get();
        if !call.has_returned {
            let call = Call { has_returned: true, ..call };
            (thread.work, thread.registers.pc) = (Some(Work::Call(call)), CALLER);
            thread.set_register(arch::RESULT_REGISTER, call.block);
            thread.set_register(arch::STACK_POINTER, sp + arch::CALL_PUSHES);
            return self.pass(tid, call);
        }
        thread.work = None;
        thread.set_register(arch::STACK_POINTER, sp - arch::CALL_PUSHES);
        match call.function {
            Function::Make => {
                thread.space.objects.borrow_mut().insert(call.block, Life::Since(call.began_at))
            }
            Function::Free => thread.space.objects.borrow_mut().remove(&call.block),
        };
    }

    /// Fires what is set at the entry or the return that the thread has come to, and goes on if nothing stops it.
    fn pass(&mut self, tid: Tid, call: Call) {
        let registers = self.thread(tid).registers;
        self.trap(tid, registers.pc, &Trap { registers: Some(registers), ..Trap::default() });
        self.fire_uprobes(tid, call);
        self.advance(tid);
    }

    /// Stops the thread where the real BPF programs would: when an object has been made, and when a block among
    /// the live objects is about to be freed.
    fn fire_uprobes(&mut self, tid: Tid, call: Call) {
        let (space, registers) = (self.thread(tid).space.clone(), self.thread(tid).registers);
        for (&watch, uprobes) in space.uprobes.borrow_mut().iter_mut() {
            let paired = match (call.function, call.has_returned) {
                _ if uprobes.probes[call.function as usize] != Probe::Set => continue,
                (Function::Make, true) => {
                    uprobes.made += 1;
                    Some(Box::new(Paired {
                        nth: Some(uprobes.made),
                        made_before: uprobes.made - 1,
                        at_entry: at_entry(registers, call),
                    }))
                }
                (Function::Free, false) if uprobes.census.live.contains(Addr::new(call.block)) => None,
                _ => continue,
            };
            let hook = Hook::Object { watch, function: call.function as usize, at_return: call.has_returned };
            let trap = Trap { registers: Some(registers), paired, ..Trap::default() };
            self.thread(tid).hooks_fired.push((hook, trap));
            self.stop(tid, StopReason::Held);
        }
    }

    /// The program replaces the code of `function`, and with it any uprobes.
    pub(super) fn patch(&mut self, tid: Tid, function: Function) {
        self.allow_missed_calls();
        for uprobes in self.thread(tid).space.uprobes.borrow_mut().values_mut() {
            let probe = &mut uprobes.probes[function as usize];
            if *probe == Probe::Set {
                *probe = Probe::Overwritten;
            }
        }
    }
}

fn at_entry(mut registers: Registers, call: Call) -> Registers {
    registers.pc = call.function.addr().get();
    registers.general[usize::from(arch::ARGUMENTS[0])] = call.block;
    if let Some(link) = arch::LINK_REGISTER {
        registers.general[usize::from(link)] = CALLER;
    }
    registers
}
