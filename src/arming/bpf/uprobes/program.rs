//! Generates the program behind one uprobe. The program holds the thread only for a call that matters.
//!
//! At a function's entry it keeps the registers in a hash table, and at an exit it finds them again. A call matters
//! if it makes an object that `--pick` may accept, or if one of its blocks reaches into a span of the gate.
//!
//! The kernel knows only the span of the live objects and that of the freed ones, so any `free` or `malloc` inside a
//! span holds the thread, and tripline looks the block up. With many objects their pages are protected anyway, which
//! costs more.
//!
//! The terms come from the watch's lifecycle. `watch/triggers/object.rs` judges the same terms again, and cannot tell
//! what carried a hook.

use crate::arch::{self, KERNEL_WORDS};
use crate::arming::bpf::assembler::Alu::{Add, Left, Right, Xor};
use crate::arming::bpf::assembler::Test::{Above, AtLeast, AtMost, Equal, NotEqual};
use crate::arming::bpf::assembler::{
    Assembler, CELL, CONTEXT, FRAME, Helper, Label, R0, R1, R2, R3, R4, RECORD, Register, SPARE, word,
};
use crate::arming::bpf::condition::{Leaves, Translator};
use crate::model::{Block, Carrier, Exit, HookRole, Hooked, Input, Term};
use crate::plan::runs_in_kernel;

/// The words that one watch's programs in one process share with tripline.
pub mod gate {
    pub const CALLS: usize = 0;
    pub const MADE: usize = 1;
    /// The number of calls that mattered, or may have, and could not be reported.
    pub const LOST: usize = 2;
    /// The last result, and the thread that it went to.
    pub const LAST_OBJECT: usize = 3;
    pub const LAST_THREAD: usize = 4;
    /// The span of the live objects, and that of the freed ones. Each takes two words: its start and its end.
    pub const LIVE: usize = 5;
    pub const FREED: usize = 7;
    /// How often any of the uprobes has fired.
    pub const TRAPS: usize = 9;
    /// From here on, whether each function's programs are to do anything.
    pub const IS_OPEN: usize = 10;
}

/// What is kept of a call from its entry to its exit, under its gate, its role and its stack pointer.
pub mod call {
    pub const KEY_BYTES: usize = 16;
    pub const FUNCTION: usize = 0;
    pub const RETURN_ADDRESS: usize = 1;
    pub const MADE: usize = 2;
    pub const REGISTERS: usize = 3;
    pub const WORDS: usize = REGISTERS + crate::arch::KERNEL_WORDS;
}

/// The words of a record before its registers: its gate, its function, its thread, at an exit the result's register
/// plus one, and the object's number. The registers follow, and at an exit those of the entry.
const RECORD_HEAD: usize = 5;

/// The variables on the program's stack start here.
const SCRATCH: i16 = -16;
const THREAD: i16 = -24;
const NTH: i16 = -32;
const OBJECT: i16 = -40;
const KEY: i16 = -56;

/// Where a program runs, and what it writes to.
#[derive(Clone, Copy)]
pub struct Setting {
    pub ring: i32,
    pub calls: i32,
    pub gate: i32,
    pub gate_id: u32,
    /// The device and inode of the process's own pid namespace, and its number there.
    pub namespace: (u64, u64),
    pub pid: i32,
}

/// Where a uprobe's program finds an input.
fn locate(input: Input) -> (Register, i16) {
    match input {
        Input::Register(number) => (CONTEXT, word(arch::kernel_word(Some(number as u8)))),
        Input::AtEntry(number) => (SPARE, word(call::REGISTERS + arch::kernel_word(Some(number)))),
        Input::Nth => (FRAME, NTH),
        _ => (FRAME, OBJECT),
    }
}

/// Whether a uprobe's program can evaluate `term`.
fn can_translate(term: &Term) -> bool {
    let is_located =
        |input| matches!(input, Input::Register(_) | Input::AtEntry(_) | Input::Nth | Input::Object);
    let plain = term.replaced(&|part| match part {
        Term::Input(Input::AtEntry(_) | Input::Nth | Input::Object) => Some(Term::Input(Input::Register(0))),
        _ => None,
    });
    !term.uses(|input| !is_located(input)) && runs_in_kernel(&plain, 0)
}

/// The program for the entry of the lifecycle's `function`, or for one of its exits.
pub fn emit(setting: Setting, function: usize, hooked: &Hooked, exit: Option<Exit>) -> Vec<u64> {
    let mut asm = Assembler::default();
    let [report, lost, done] = [(); 3].map(|()| asm.label());
    let mut emitter =
        UprobeEmitter { asm, setting, function: function as i32, hooked, exit, report, lost, done };
    emitter.begin();
    match (&hooked.carrier, exit) {
        (_, Some(_)) => emitter.judge_exit(),
        (Carrier::Uprobes(entrance, _), None) => emitter.keep_call(entrance.depth),
        _ if hooked.role == HookRole::Ends => emitter.judge_blocks(gate::LIVE, done),
        _ => emitter.report_call(done),
    }
    emitter.asm.place(lost).set(R0, 1).atomic_add(CELL, word(gate::LOST), R0);
    // Returning 0 keeps perf from also taking a sample.
    emitter.asm.place(done).set(R0, 0).exit();
    emitter.asm.finish()
}

struct UprobeEmitter<'a> {
    asm: Assembler,
    setting: Setting,
    function: i32,
    hooked: &'a Hooked,
    exit: Option<Exit>,
    report: Label,
    lost: Label,
    done: Label,
}

impl UprobeEmitter<'_> {
    /// Finds the gate. Another process may share the memory, and so the uprobe, without being traced.
    fn begin(&mut self) {
        let (asm, Setting { gate, namespace: (device, inode), pid, .. }, done) =
            (&mut self.asm, self.setting, self.done);
        asm.set(CONTEXT, R1).set(R0, 0).lookup(gate, done).set(CELL, R0);
        asm.set(R0, 1).atomic_add(CELL, word(gate::TRAPS), R0);
        asm.load(R0, CELL, word(gate::IS_OPEN + self.function as usize)).jump_if(R0, Equal, 0, done);
        asm.store(FRAME, THREAD, 0).store(FRAME, NTH, 0);
        asm.constant(R1, device).constant(R2, inode).address(R3, FRAME, THREAD).set(R4, 8);
        asm.call(Helper::ThreadInNamespace).jump_if(R0, NotEqual, 0, done);
        asm.load(R0, FRAME, THREAD).alu(Right, R0, 32).jump_if(R0, NotEqual, pid, done);
    }

    fn translate(&mut self, term: &Term, unknown: Label) {
        let result = Term::Input(Input::Register(arch::RESULT_REGISTER.into()));
        let held_in = self.exit.map(|exit| Term::Input(Input::Register(exit.result.into())));
        let term = term.replaced(&|part| held_in.clone().filter(|_| *part == result));
        Translator { asm: &mut self.asm, leaves: Leaves::Live { scratch: SCRATCH, locate }, unknown }
            .term(&term, 0);
    }

    /// Makes the key of the call that began `depth` bytes up the stack, and leaves its return address in `RECORD`.
    fn identify_call(&mut self, depth: u64) {
        let owner = u64::from(self.setting.gate_id) << 1 | u64::from(self.hooked.role == HookRole::Makes);
        let sp = Term::Input(Input::Register(arch::STACK_POINTER.into())).plus(depth);
        self.asm.constant(R0, owner).store(FRAME, KEY, R0);
        self.translate(&sp, self.lost);
        self.asm.store(FRAME, KEY + 8, R0);
        let in_register = arch::LINK_REGISTER.map(|link| Term::Input(Input::Register(link.into())));
        let (leaves, unknown) = (Leaves::Live { scratch: SCRATCH, locate }, self.lost);
        Translator { asm: &mut self.asm, leaves, unknown }.term(&in_register.unwrap_or(sp.load_word()), 0);
        // Its upper bits may be a signature.
        self.asm.set(RECORD, R0).alu(Left, RECORD, 16);
    }

    /// At an entry, keeps the call's registers for its exit. The call began `depth` bytes up the stack.
    fn keep_call(&mut self, depth: u64) {
        self.asm.set(R0, i32::from(self.hooked.role == HookRole::Makes)).atomic_add(
            CELL,
            word(gate::CALLS),
            R0,
        );
        self.identify_call(depth);
        let (asm, at) = (&mut self.asm, |index| KEY - word(call::WORDS) + word(index));
        asm.store(FRAME, at(call::FUNCTION), self.function).store(FRAME, at(call::RETURN_ADDRESS), RECORD);
        asm.load(R0, CELL, word(gate::MADE)).store(FRAME, at(call::MADE), R0);
        for index in 0..KERNEL_WORDS {
            asm.load(R0, CONTEXT, word(index)).store(FRAME, at(call::REGISTERS + index), R0);
        }
        let register = |number| at(call::REGISTERS + arch::kernel_word(number));
        asm.load(R0, FRAME, KEY + 8).store(FRAME, register(Some(arch::STACK_POINTER)), R0);
        asm.constant(R0, self.hooked.addr.get()).store(FRAME, register(None), R0);
        asm.map(R1, self.setting.calls).address(R2, FRAME, KEY).address(R3, FRAME, at(0)).set(R4, 0);
        asm.call(Helper::MapUpdate).jump_if(R0, Equal, 0, self.done);
    }

    /// At an exit, finds the call and judges it. Code that a tail call leads to is also reached in other ways, and
    /// then no call is found.
    fn judge_exit(&mut self) {
        self.identify_call(0);
        let (asm, calls, done) = (&mut self.asm, self.setting.calls, self.done);
        asm.map(R1, calls).address(R2, FRAME, KEY).call(Helper::MapLookup).jump_if(R0, Equal, 0, done);
        asm.set(SPARE, R0).load(R0, SPARE, word(call::FUNCTION)).jump_if(R0, NotEqual, self.function, done);
        let close = asm.label();
        asm.load(R0, SPARE, word(call::RETURN_ADDRESS)).jump_if(R0, NotEqual, RECORD, close);
        match self.hooked.role {
            HookRole::Makes => self.judge_result(close),
            _ => self.judge_blocks(gate::FREED, close),
        }
        self.asm.place(close).map(R1, calls).address(R2, FRAME, KEY).call(Helper::MapDelete).jump(done);
    }

    /// Counts the object, and reports it unless `--pick` is sure to reject it.
    fn judge_result(&mut self, next: Label) {
        let [is_new, counted] = [(); 2].map(|()| self.asm.label());
        self.translate(&self.hooked.blocks[0].start, self.lost);
        let asm = &mut self.asm;
        // Neither a null pointer nor an error code is an object.
        asm.store(FRAME, OBJECT, R0).alu(Add, R0, 4096).jump_if(R0, AtMost, 2 * 4096 - 1, next);
        // An outer call that passes on what an inner one has just made counts nothing.
        asm.load(R0, FRAME, OBJECT).load(R1, CELL, word(gate::LAST_OBJECT)).alu(Xor, R1, R0);
        asm.store(CELL, word(gate::LAST_OBJECT), R0);
        asm.load(R0, FRAME, THREAD).load(R2, CELL, word(gate::LAST_THREAD));
        asm.store(CELL, word(gate::LAST_THREAD), R0).jump_if(R1, NotEqual, 0, is_new);
        asm.jump_if(R2, NotEqual, R0, is_new);
        asm.load(R0, CELL, word(gate::MADE)).load(R1, SPARE, word(call::MADE));
        asm.jump_if(R0, Above, R1, counted);
        asm.place(is_new).set(R0, 1).fetch_and_add(CELL, word(gate::MADE), R0).alu(Add, R0, 1);
        asm.place(counted).store(FRAME, NTH, R0);
        if let Some(pick) = self.hooked.pick.as_ref().filter(|pick| can_translate(pick)) {
            self.translate(pick, self.report);
            self.asm.jump_if(R0, Equal, 0, next);
        }
        self.report_call(next);
    }

    /// Reports the call if one of its blocks may reach into the gate's `span`.
    fn judge_blocks(&mut self, span: usize, next: Label) {
        for Block { start, size, .. } in &self.hooked.blocks {
            let elsewhere = self.asm.label();
            self.translate(start, self.report);
            self.asm.jump_if(R0, Equal, 0, elsewhere).load(R1, CELL, word(span + 1));
            self.asm.jump_if(R0, AtLeast, R1, elsewhere).store(FRAME, OBJECT, R0);
            self.translate(size.as_ref().unwrap_or(&Term::Const(0)), self.report);
            self.asm.load(R1, FRAME, OBJECT).alu(Add, R0, R1).load(R1, CELL, word(span));
            self.asm.jump_if(R0, AtLeast, R1, self.report).place(elsewhere);
        }
        self.asm.jump(next);
        self.report_call(next);
    }

    /// Writes the call's record, and stops the thread.
    fn report_call(&mut self, next: Label) {
        let (asm, sets) = (&mut self.asm, if self.exit.is_some() { 2 } else { 1 });
        asm.place(self.report).map(R1, self.setting.ring);
        asm.set(R2, i32::from(word(RECORD_HEAD + sets * KERNEL_WORDS)));
        asm.set(R3, 0).call(Helper::RingReserve).jump_if(R0, Equal, 0, self.lost).set(RECORD, R0);
        asm.store(RECORD, word(0), self.setting.gate_id as i32).store(RECORD, word(1), self.function);
        asm.load(R0, FRAME, THREAD).store(RECORD, word(2), R0);
        asm.store(RECORD, word(3), self.exit.map_or(0, |exit| i32::from(exit.result) + 1));
        asm.load(R0, FRAME, NTH).store(RECORD, word(4), R0);
        for (set, (base, first)) in
            [(CONTEXT, 0), (SPARE, call::REGISTERS)].into_iter().take(sets).enumerate()
        {
            for index in 0..KERNEL_WORDS {
                asm.load(R0, base, word(first + index));
                asm.store(RECORD, word(RECORD_HEAD + set * KERNEL_WORDS + index), R0);
            }
        }
        // The stop wakes tripline, so the ring need not.
        const NO_WAKEUP: i32 = 1;
        asm.set(R1, RECORD).set(R2, NO_WAKEUP).call(Helper::RingSubmit);
        asm.set(R1, libc::SIGSTOP).call(Helper::SignalThread).jump_if(R0, NotEqual, 0, self.lost).jump(next);
    }
}
