//! Records the writes to each target in one run, for each process that runs the failing program.

use super::code::Decoded;
use super::history::History;
use super::lead::Owner;
use super::path::{Known, Step};
use super::scene::Scene;
use super::targets::Target;
use super::write::{Facts, Write};
use crate::arch;
use crate::model::{Addr, AddrRange, Pid, Registers};
use crate::session::{Halt, HeldThread};
use crate::target::Memory;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long one run may spend on looking at writes that may turn out not to matter: those of the value that
/// is asked about, and as long again for the others.
const LOOKING_TIME: Duration = Duration::from_millis(200);
const MAX_STACK_BYTES: u64 = 8 << 20;
/// These give memory its first contents.
const MAPPING_CALLS: [i64; 5] =
    [libc::SYS_mmap, libc::SYS_mremap, libc::SYS_munmap, libc::SYS_brk, libc::SYS_shmat];
/// These write through pointers that are not their arguments.
const SCATTERING_CALLS: [i64; 5] =
    [libc::SYS_readv, libc::SYS_preadv, libc::SYS_preadv2, libc::SYS_recvmsg, libc::SYS_recvmmsg];

#[derive(Clone)]
pub struct Wanted {
    pub target: Target,
    pub value: Option<Vec<u8>>,
}

pub struct Recorder<'a> {
    wanted: Vec<Wanted>,
    decoded: &'a Decoded,
    /// One for each of `wanted`. A forked child shares its parent's until either writes.
    histories: FxHashMap<Pid, Vec<Rc<History>>>,
    sequence: u64,
    /// On other writes, and on those of the wanted value.
    spent: [Duration; 2],
}

/// Memory that is not mapped yet will begin as zeros.
pub fn contents(memory: &Memory, target: Target) -> Vec<u8> {
    memory.vector(target.range).unwrap_or_else(|| vec![0; target.range.len as usize])
}

/// For a system call that fills one buffer and returns the count: the bytes that it has written, and the length
/// that it was given. What any other call has written is not known, only that the bytes changed meanwhile.
fn filled_buffer((number, arguments): (i64, [u64; 6]), result: u64) -> Option<(AddrRange, u64)> {
    let (buffer, len) = match number {
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_recvfrom => (arguments[1], arguments[2]),
        libc::SYS_getrandom | libc::SYS_getcwd => (arguments[0], arguments[1]),
        _ => return None,
    };
    (result as i64 > 0).then(|| (AddrRange { addr: Addr::new(buffer), len: result.min(len) }, len))
}

/// Whether the thread is on the owner's stack, and that call is not in progress.
pub fn is_stray(thread: &mut HeldThread, registers: &Registers, owner: Owner, decoded: &Decoded) -> bool {
    let (frames, is_truncated) = thread.frames(registers);
    let code = super::code::Code { decoded, space: thread.space() };
    match frames.iter().find(|frame| frame.step.frame_address >= Some(owner.frame_address)) {
        _ if arch::stack_pointer(registers).abs_diff(owner.frame_address) > MAX_STACK_BYTES => false,
        Some(frame) if frame.step.frame_address == Some(owner.frame_address) => {
            code.function_at(frame.step.code()).is_some_and(|function| function.entry != owner.entry)
        }
        // The stack of another thread lies wholly to one side.
        Some(_) => thread.stack_holds(owner.frame_address),
        None => !is_truncated && thread.stack_holds(owner.frame_address),
    }
}

impl<'a> Recorder<'a> {
    pub fn new(wanted: Vec<Wanted>, decoded: &'a Decoded) -> Self {
        Self { wanted, decoded, histories: FxHashMap::default(), sequence: 0, spent: Default::default() }
    }

    pub fn target(&self, index: usize) -> Target {
        self.wanted[index].target
    }

    pub fn begin(&mut self, pid: Pid, memory: &Memory) {
        let first = |wanted: &Wanted| Rc::new(History::beginning_with(contents(memory, wanted.target)));
        self.histories.insert(pid, self.wanted.iter().map(first).collect());
    }

    pub fn fork(&mut self, parent: Pid, child: Pid) {
        self.histories.extend(self.histories.get(&parent).cloned().map(|all| (child, all)));
    }

    pub fn forget(&mut self, pid: Pid) {
        self.histories.remove(&pid);
    }

    pub fn histories(&self, pid: Pid) -> &[Rc<History>] {
        self.histories.get(&pid).map_or(&[], Vec::as_slice)
    }

    pub fn begin_again(&mut self, pid: Pid, index: usize, memory: &Memory) {
        let bytes = contents(memory, self.target(index));
        if let Some(all) = self.histories.get_mut(&pid) {
            Rc::make_mut(&mut all[index]).begin_again(bytes);
        }
    }

    /// Numbers a write, which then needs only to be [kept](Self::keep).
    fn numbered(&mut self, pid: Pid, index: usize, write: Write) -> Option<Write> {
        let history = Rc::make_mut(&mut self.histories.get_mut(&pid)?[index]);
        let (ordinal, ordinal_of_value) = history.number(write.pc, &write.new);
        self.sequence += 1;
        Some(Write { ordinal, ordinal_of_value, sequence: self.sequence, ..write })
    }

    /// Other processes see a write to memory that they share.
    pub fn keep(&mut self, (pid, is_shared): (Pid, bool), index: usize, write: &Write, width: usize) {
        for (_, all) in self.histories.iter_mut().filter(|(other, _)| **other == pid || is_shared) {
            Rc::make_mut(&mut all[index]).add(write.clone(), width);
        }
    }

    /// The write of a hit, without its facts.
    pub fn write_of(&mut self, index: usize, halt: &Halt, memory: &Memory) -> Option<Write> {
        let (hit, pid) = (&halt.hit, Pid(halt.hit.pid));
        let write = Write {
            old: self.histories(pid).get(index)?.current().into(),
            new: hit.new_bytes().unwrap_or_else(|| contents(memory, self.target(index))),
            pc: hit.ip.unwrap_or_default(),
            instruction: hit.instruction.clone(),
            stack: hit.stack.clone(),
            ..Write::default()
        };
        self.numbered(pid, index, write)
    }

    /// Whether a write is worth a look now, which spares a run if it turns out to matter.
    pub fn is_promising(&self, pid: Pid, index: usize, write: &Write) -> bool {
        let is_wanted = self.wanted[index].value.as_ref().is_none_or(|value| *value == write.new);
        let is_new_writer =
            self.histories(pid)[index].writes().next_back().is_none_or(|last| last.pc != write.pc);
        (is_wanted || is_new_writer) && self.spent[usize::from(is_wanted)] < LOOKING_TIME
    }

    /// For a thread that is held just after `write`, with `registers` as its hit has them.
    pub fn look(
        &mut self,
        mut thread: HeldThread,
        registers: &Registers,
        index: usize,
        write: &Write,
        trace: &[Rc<Step>],
    ) -> Facts {
        let (start, Wanted { target, value }) = (Instant::now(), &self.wanted[index]);
        let after = Known::all(&thread.registers(), thread.thread_pointer());
        let facts = Facts::of_store(
            &mut Scene::new(thread, registers, self.decoded, trace),
            write,
            target.range,
            after,
        );
        // The first look also reads the debug information.
        self.spent[usize::from(value.as_ref().is_none_or(|it| *it == write.new))] +=
            start.elapsed().min(LOOKING_TIME / 8);
        facts
    }

    /// For a thread that is held at the end of a system call.
    pub fn after_system_call(
        &mut self,
        pid: Pid,
        mut thread: HeldThread,
        index: usize,
        (number, arguments): (i64, [u64; 6]),
    ) {
        let (target, registers) = (self.target(index), thread.registers());
        let Some(old) = self.histories(pid).get(index).map(|history| history.current().to_vec()) else {
            return;
        };
        let new = contents(thread.space().memory(), target);
        let result = registers.general[usize::from(arch::RESULT_REGISTER)];
        let reaches = |&start: &u64| {
            (start..start.saturating_add(result.clamp(1024, 1 << 31)))
                .contains(&(target.range.end().get() - 1))
                || target.range.contains(Addr::new(start))
        };
        if new == old {
            return;
        } else if MAPPING_CALLS.contains(&number) {
            return self.begin_again(pid, index, thread.space().memory());
        } else if !(SCATTERING_CALLS.contains(&number) || arguments.iter().any(reaches)) {
            return;
        }
        let write = Write {
            old,
            new,
            pc: registers.pc_addr(),
            stack: thread.backtrace(),
            by_system_call: true,
            ..Write::default()
        };
        let Some(write) = self.numbered(pid, index, write) else { return };
        let facts = Facts::of_system_call(
            &mut Scene::new(thread, &registers, self.decoded, &[]),
            &write,
            target.range,
            filled_buffer((number, arguments), result),
        );
        self.keep((pid, false), index, &Write { facts: Some(facts.into()), ..write }, usize::MAX);
    }
}
