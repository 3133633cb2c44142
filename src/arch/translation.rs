//! The vocabulary in which a processor's translator describes the code that it has made for a replay.
//!
//! A translation does what the program's code does, with a check before each access. At every one of its
//! instructions an [`Origin`] tells how to get the program's own registers back, so a thread can be stopped anywhere.
//! All offsets are from the start of the arena, whose layout is in `sys::check_code`. Placing the code, and linking
//! its branches, are left to the caller.
#![cfg_attr(target_arch = "aarch64", allow(dead_code))]

use super::Probe;
use crate::model::{Access, Addr, AddrRange, Term};

/// Some bytes that an instruction reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExactAccess {
    pub bytes: AddrRange,
    pub access: Access,
    /// False if the instruction may leave any of the bytes alone, so that only those which change count.
    pub is_certain: bool,
}

/// What a function of the allocator does, as far as the routines in the replay can follow it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllocatorCall {
    /// The function frees its first argument.
    pub frees: bool,
    pub allocates: bool,
    /// The registers whose product is the size of the block in the result. `None` if the block is told otherwise.
    pub factors: Option<Vec<u8>>,
}

/// What the routine that follows objects is to do at an instruction.
#[derive(Clone, Copy, Default)]
pub struct ObjectHook {
    /// A call whose result was awaited has returned here before.
    pub is_return: bool,
    /// A function begins here that makes or frees objects. The other fields are about that.
    pub is_entry: bool,
    pub awaits_result: bool,
    pub copies_stack: bool,
    /// The word before the first argument tells the size of the block that is freed.
    pub reads_header: bool,
}

/// What is to happen at an instruction before it runs, in this order.
#[derive(Default)]
pub struct Hooks<'a> {
    /// The thread traps if it has all these values.
    pub probes: Option<&'a [(Probe, u64)]>,
    pub traps: bool,
    pub allocator: Option<&'a AllocatorCall>,
    pub object: ObjectHook,
}

/// The most instructions in a *stretch*, which is code that runs straight through and ends with a branch at the latest.
pub const MAX_STRETCH: usize = 24;

/// One value in the record of a stretch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TracedValue {
    /// The index of the instruction in the stretch.
    pub instruction: u8,
    /// The register's DWARF number, or [`THREAD_BASE`](super::THREAD_BASE) for the thread pointer.
    pub register: u8,
    /// The value is that after the instruction, and not before it.
    pub is_after: bool,
}

/// What traced code writes each time that a stretch runs: a word with its number, and one for each of these values.
pub struct StretchRecord {
    pub number: u32,
    /// In the order in which they exist.
    pub values: Vec<TracedValue>,
}

/// How far a thread has got with the latest record of its trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenRecord {
    /// The length that the whole record has.
    pub words: u8,
    /// How many of the stretch's instructions have not been finished.
    pub unfinished: u8,
}

/// What the translator is asked for.
pub trait TranslationPlan {
    fn checks_reads(&self) -> bool;
    /// Whether each return must look for the end of an allocator's call.
    fn follows_allocator(&self) -> bool;
    /// Whether `cpuid` must be left to tripline.
    fn emulates_cpuid(&self) -> bool;
    fn hooks(&self, pc: Addr) -> Hooks<'_>;
    /// Whether the instruction at `pc` has a translation already, to which the block can jump.
    fn is_translated(&self, pc: Addr) -> bool;
    /// The record for the stretch that is all of `code`. Only traced code asks for that.
    fn record_of(&self, code: &[u8], pc: Addr) -> StretchRecord;
}

/// How the program's code can change without a change of its mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CodeKind {
    Fixed,
    /// By a store to its own address, which the checks see.
    Writable,
    /// Through another mapping, so each instruction is compared with its translation before it runs.
    Shared,
}

/// Where a thread in translated code stands in the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The first byte of translated code for which this holds. It holds up to the next origin.
    pub offset: u32,
    pub pc: Addr,
    /// The registers whose values are in the context, as a bit for each number in instructions.
    pub saved: u16,
    pub stage: Stage,
    /// In traced code, the record that is not whole yet.
    pub record: Option<OpenRecord>,
}

/// How far a thread has got with the instruction of its [`Origin`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The hooks have yet to run. A trap or a fault is a hook's.
    Arriving,
    /// The hooks have run, and the instruction has had no effect. A fault is the program's.
    Begun,
    /// The hooks have run, and the trace is being written. A fault means that it is full.
    Tracing,
    /// An indirect branch has been made, to the address in the first register. `pc` means nothing.
    Branching,
    /// A trap for a branch whose target has no translation.
    Unlinked,
    /// A trap for an instruction that must run untranslated.
    Untranslated,
    /// A trap for an instruction whose bytes have changed.
    Outdated,
    /// A trap, with room for a jump, for the first time that the check of this operand finds marks. The stub that is
    /// made then goes back to `resume`.
    Marked { operand: u8, resume: u32 },
    /// The thread is on its way to or from this routine, and cannot be stopped. A routine that asks for tripline
    /// returns to such an origin.
    Calling(u32),
}

/// The translation of one instruction.
#[derive(Clone, Copy, Debug)]
pub struct TranslatedInstruction {
    /// Where a branch to the instruction goes.
    pub start: u32,
    /// Where a thread goes on that has had its traps.
    pub body: u32,
}

/// A direct branch in translated code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub target: Addr,
    /// The offset of its 32-bit displacement, which is relative to its own end.
    pub at: u32,
    /// The trap that it leads to while its target has no translation.
    pub trap: u32,
}

#[derive(Default)]
pub struct Translation {
    /// If an instruction leaves its own address in the floating-point register set, the index of that word.
    pub leaves_address_in: Option<usize>,
    pub code: Vec<u8>,
    pub origins: Vec<Origin>,
    pub instructions: Vec<(Addr, TranslatedInstruction)>,
    pub links: Vec<Link>,
    /// The addresses that the block's calls return to.
    pub return_addresses: Vec<Addr>,
    /// How many bytes of the program's code the block stands for.
    pub len: u64,
}

/// The tests by which the replay itself drops an access to one watch's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccessFilter {
    pub condition: Option<Term>,
    /// A write that leaves its bytes as they were is dropped.
    pub changed_only: bool,
    /// The length of what `old` and `new` stand for.
    pub unit_len: u64,
}
