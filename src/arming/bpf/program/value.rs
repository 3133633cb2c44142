//! The part of a trap's program that finds the place's old and new values, and how sure they are.
//!
//! The filter may drop a trap only on values that hold whatever other threads did. An instruction's own
//! operand always does. Memory and the previous value do if only one thread can write the place, or if
//! the instruction's arithmetic leads from one to the other and no race has been seen of late.

use super::{DETAILS, IS_SUSPECT, OPERAND, SURE, TrapEmitter, VERDICT, WRITES, register_word};
use crate::arch::{self, Arithmetic, KERNEL_WORDS};
use crate::arming::bpf::assembler::Alu::{self, Add, And, Left, Multiply, Or, Right, Subtract, Xor};
use crate::arming::bpf::assembler::Test::{Above, AnyBit, AtLeast, AtMost, Equal, NotEqual};
use crate::arming::bpf::assembler::{
    CELL, FRAME, Helper, Label, R0, R1, R2, R3, R4, R5, RECORD, Register, SPARE, word,
};
use crate::arming::bpf::layout::{cell, record, site};
use crate::plan::MAX_TRAP_DELAY_NS;

/// Where the threads cannot be counted, one that has had the place to itself for this long is taken to be
/// its only writer. This is a heuristic, and tripline reports a gap if a later trap proves it wrong.
const SOLE_WRITER_NS: i32 = 1_000_000_000;
const BOTH: i32 = record::HAS_OLD | record::HAS_NEW;

impl TrapEmitter<'_> {
    /// How many upper bits of a word are not part of the place.
    fn spare_bits(&self) -> i32 {
        (64 - 8 * self.settings.capture_len.min(8) as i32) % 64
    }

    /// Loads into `destination` the register that a byte of the site in `R0` names.
    fn site_register(&mut self, destination: Register, byte: usize, invalid: Label) {
        let asm = &mut self.asm;
        asm.load_byte(R5, R0, word(site::SMALL) + byte as i16);
        asm.jump_if(R5, Above, KERNEL_WORDS as i32, invalid);
        asm.alu(Left, R5, 3).set(destination, RECORD).alu(Add, destination, R5);
        asm.load(destination, destination, word(record::REGISTERS));
    }

    /// Looks the instruction up, and takes its operand if that covers the place.
    fn consult_site(&mut self) {
        let [unknown, without_operand] = [(); 2].map(|()| self.asm.label());
        let small = |byte: usize| word(site::SMALL) + byte as i16;
        let (spare_bits, asm) = (self.spare_bits(), &mut self.asm);
        asm.load(R0, CELL, word(cell::BREAKPOINT)).alu(Left, R0, 32);
        asm.load(R1, RECORD, register_word(None)).alu(Add, R0, R1);
        asm.constant(R1, site::MIXER).alu(Multiply, R0, R1).alu(Right, R0, 64 - site::INDEX_BITS as i32);
        asm.lookup(self.maps.sites, unknown);
        asm.load(R1, R0, word(site::PC)).load(R2, RECORD, register_word(None));
        asm.jump_if(R1, NotEqual, R2, unknown);
        asm.load(R1, R0, word(site::BREAKPOINT)).load(R2, CELL, word(cell::BREAKPOINT));
        asm.jump_if(R1, NotEqual, R2, unknown);
        asm.store(FRAME, DETAILS, site::IS_KNOWN);
        asm.load_byte(R1, R0, small(site::WRITES)).store(FRAME, WRITES, R1).set(R3, 0);
        asm.load_byte(R4, R0, small(site::POSITIONS)).jump_if(R4, Equal, 0, without_operand);
        self.site_register(R1, site::BASE, unknown);
        self.site_register(R2, site::INDEX, unknown);
        let asm = &mut self.asm;
        asm.load_byte(R5, R0, small(site::SCALE)).alu(And, R5, 63).alu(Left, R2, R5).alu(Add, R1, R2);
        asm.load(R2, R0, word(site::DISPLACEMENT)).alu(Add, R1, R2);
        asm.load(R2, CELL, word(cell::ADDRESS)).alu(Subtract, R2, R1).jump_if(R2, AtLeast, R4, unknown);
        self.site_register(R1, site::SOURCE, unknown);
        let asm = &mut self.asm;
        asm.load(R5, R0, word(site::IMMEDIATE)).alu(Or, R1, R5);
        asm.load_byte(R5, R0, small(site::SOURCE_SHIFT)).alu(Left, R2, 3).alu(Add, R2, R5);
        asm.alu(And, R2, 63).alu(Right, R1, R2);
        asm.alu(Left, R1, spare_bits).alu(Right, R1, spare_bits).store(FRAME, OPERAND, R1);
        asm.load(R2, R0, word(site::DETAILS)).jump_if(R2, AnyBit, site::UPDATES, without_operand);
        asm.store(RECORD, word(record::NEW), R1).set(R3, record::HAS_NEW);
        asm.place(without_operand).load_byte(R4, R0, small(site::VERDICT)).load(R5, R0, word(site::DETAILS));
        // If tripline replaced the entry meanwhile, none of this holds.
        asm.load(R1, R0, word(site::PC)).load(R2, RECORD, register_word(None));
        asm.jump_if(R1, NotEqual, R2, unknown);
        asm.store(FRAME, VERDICT, R4).store(FRAME, DETAILS, R5).store(FRAME, SURE, R3);
        asm.store(RECORD, word(record::FLAGS), R3).place(unknown);
    }

    /// Puts the old and new values in the record, and says in `SURE` which of them the filter may rely on.
    pub(super) fn find_value(&mut self) {
        let (len, is_filtered) = (self.settings.capture_len, self.settings.filter.is_some());
        if len <= 8 && (is_filtered || self.settings.traps_reads) || len > 0 && self.can_hold() {
            self.consult_site();
        }
        // The time comes before the reading, so that tripline can put readings in their order.
        if len > 0 {
            self.asm.call(Helper::Time).store(RECORD, word(record::TIME), R0);
            self.read_place();
        }
        if len > 0 && is_filtered {
            let kept = self.asm.label();
            self.skip_in_child(kept);
            self.keep_value();
            self.find_rival();
            self.weigh_values();
            self.asm.place(kept);
        }
    }

    /// Leaves the place's bytes in the record's capture, or else the operand that stands for them.
    fn read_place(&mut self) {
        let [unread, done] = [(); 2].map(|()| self.asm.label());
        if self.settings.traps_reads && !arch::TRAPS_BEFORE_ACCESS {
            self.asm.load(R0, FRAME, SURE).jump_if(R0, NotEqual, 0, unread);
        }
        self.asm.load(R3, CELL, word(cell::ADDRESS));
        self.read(record::CAPTURE, self.settings.capture_len, unread);
        let (value, flag) = if arch::TRAPS_BEFORE_ACCESS {
            (record::OLD, record::HAS_OLD)
        } else {
            (record::NEW, record::HAS_NEW)
        };
        let asm = self.flag(record::HAS_MEMORY | flag);
        asm.load(R0, FRAME, SURE).jump_if(R0, AnyBit, flag, done);
        asm.load(R0, RECORD, word(record::CAPTURE)).store(RECORD, word(value), R0).jump(done);
        asm.place(unread).load(R0, RECORD, word(record::NEW)).store(RECORD, word(record::CAPTURE), R0);
        asm.place(done);
    }

    /// Keeps this reading in the shared cell, and takes the previous one as the old value. tripline cannot do that,
    /// because it never sees the traps that are dropped.
    fn keep_value(&mut self) {
        let asm = &mut self.asm;
        asm.load(R0, RECORD, word(record::NEW)).store(CELL, word(cell::LATEST), R0);
        if arch::TRAPS_BEFORE_ACCESS {
            return;
        }
        asm.load(R0, RECORD, word(record::CAPTURE)).load(R1, SPARE, word(cell::VALUE));
        asm.store(RECORD, word(record::OLD), R1).store(SPARE, word(cell::VALUE), R0);
        asm.load(R2, RECORD, word(record::FLAGS)).load(R1, SPARE, word(cell::VALUE_KNOWN));
        asm.alu(Multiply, R1, record::HAS_OLD).alu(Or, R1, R2).alu(Or, R1, record::HAS_FILTER);
        asm.store(RECORD, word(record::FLAGS), R1);
        asm.alu(And, R2, record::HAS_NEW).alu(Right, R2, record::HAS_NEW.ilog2() as i32);
        asm.store(SPARE, word(cell::VALUE_KNOWN), R2);
    }

    /// Notes when a thread other than this one last trapped on the place. In the kernel, that is another CPU.
    fn find_rival(&mut self) {
        let [same_writer, in_order] = [(); 2].map(|()| self.asm.label());
        let (base, writer) =
            if self.settings.inherited.is_some() { (RECORD, record::THREAD) } else { (CELL, cell::THREAD) };
        let asm = &mut self.asm;
        asm.load(R0, RECORD, word(record::TIME)).load(R1, base, word(writer));
        asm.load(R2, SPARE, word(cell::WRITER)).load(R3, SPARE, word(cell::WRITTEN_AT));
        asm.jump_if(R1, Equal, R2, same_writer);
        asm.store(SPARE, word(cell::WRITER), R1).store(SPARE, word(cell::RIVAL_AT), R3);
        // A trap that began later has already put its reading in the cell.
        asm.place(same_writer).jump_if(R3, AtMost, R0, in_order).store(SPARE, word(cell::RACED_AT), R0);
        asm.place(in_order).store(SPARE, word(cell::WRITTEN_AT), R0);
    }

    /// Jumps to `target` if the time in this field of the shared cell is at most `period` before the trap, or
    /// after it. Changes `R0` and `R5`.
    pub(super) fn jump_if_recent(&mut self, field: usize, period: i32, target: Label) {
        self.asm.load(R0, SPARE, word(field)).alu(Add, R0, period).load(R5, RECORD, word(record::TIME));
        self.asm.jump_if(R0, AtLeast, R5, target);
    }

    /// Leaves in `R3` the flags of the values that memory bears out. Goes to `contradicted` if it holds
    /// something else than the instruction has made.
    fn check_against_memory(&mut self, contradicted: Label) {
        let [compare, done] = [(); 2].map(|()| self.asm.label());
        let (spare_bits, asm) = (self.spare_bits(), &mut self.asm);
        asm.set(R3, 0).load(R0, RECORD, word(record::FLAGS)).alu(And, R0, BOTH);
        asm.jump_if(R0, NotEqual, BOTH, done);
        asm.load(R1, RECORD, word(record::NEW)).load(R0, FRAME, SURE).jump_if(R0, NotEqual, 0, compare);
        asm.load(R4, FRAME, DETAILS).alu(And, R4, site::ARITHMETIC).load(R2, FRAME, OPERAND);
        // An `and` or an `or` gives the same result for several old values.
        let checked: [(Arithmetic, Alu, i32); 5] = [
            (Arithmetic::Add, Add, BOTH),
            (Arithmetic::Subtract, Subtract, BOTH),
            (Arithmetic::Xor, Xor, BOTH),
            (Arithmetic::And, And, record::HAS_NEW),
            (Arithmetic::Or, Or, record::HAS_NEW),
        ];
        for (arithmetic, alu, borne_out) in checked {
            let other = asm.label();
            asm.jump_if(R4, NotEqual, site::arithmetic(arithmetic), other);
            asm.load(R1, RECORD, word(record::OLD)).alu(alu, R1, R2).set(R3, borne_out).jump(compare);
            asm.place(other);
        }
        asm.jump(done).place(compare).alu(Left, R1, spare_bits).alu(Right, R1, spare_bits);
        asm.load(R0, RECORD, word(record::CAPTURE)).jump_if(R0, NotEqual, R1, contradicted).place(done);
    }

    /// Adds to `SURE` the flags of the values from memory that the filter may rely on, and sets `IS_SUSPECT` if
    /// the trap may show a race to tripline.
    fn weigh_values(&mut self) {
        let [contradicted, unchanged, calm, all_sure, sure, done] = [(); 6].map(|()| self.asm.label());
        self.check_against_memory(contradicted);
        let asm = &mut self.asm;
        asm.load(R0, RECORD, word(record::OLD)).load(R1, RECORD, word(record::CAPTURE));
        asm.jump_if(R0, Equal, R1, unchanged).jump(calm);
        asm.place(contradicted).load(R0, RECORD, word(record::TIME)).store(SPARE, word(cell::RACED_AT), R0);
        asm.store(FRAME, IS_SUSPECT, 1).jump(done);
        asm.place(unchanged).load(R0, SPARE, word(cell::RIVAL_AT)).alu(Add, R0, MAX_TRAP_DELAY_NS as i32);
        asm.load(R5, RECORD, word(record::TIME)).jump_if(R5, Above, R0, calm).store(FRAME, IS_SUSPECT, 1);
        asm.place(calm).load(R1, SPARE, word(cell::THREADS)).jump_if(R1, Equal, 1, all_sure);
        self.jump_if_recent(cell::RACED_AT, MAX_TRAP_DELAY_NS as i32, done);
        self.asm.jump_if(R1, NotEqual, 0, sure);
        self.jump_if_recent(cell::RIVAL_AT, SOLE_WRITER_NS, sure);
        let asm = &mut self.asm;
        asm.alu(Or, R3, record::HAS_OLD).jump(sure);
        asm.place(all_sure).set(R3, BOTH);
        asm.place(sure).load(R0, FRAME, SURE).alu(Or, R0, R3).store(FRAME, SURE, R0).place(done);
    }
}
