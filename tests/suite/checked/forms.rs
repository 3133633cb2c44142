//! Holds the translator against the processor, on every form of instruction that touches memory.
//!
//! The forms are found by decoding every opcode. Each operand in memory gives two cases, with a random way of addressing
//! it: one that begins at the middle of an area, and one that ends there. The program runs the cases once with debug
//! registers of its own on the bytes at each side of the middle. A replay must have a hit just where one has fired.
//! Processors differ in a few forms: some fetch only the half of an operand that they need, or trap on `clflush`. A replay
//! must then report the operand as the processor's manual gives it.
//!
//! `TRIPLINE_FIRST_SEED` chooses other ways of addressing.

#![cfg(target_arch = "x86_64")]

use crate::support::*;
use iced_x86::*;
use std::collections::BTreeMap;
use std::process::Command;

const CASES: u64 = 0x2000_0000;
const CASE_SIZE: usize = 256;
const AREA: u64 = 0x3000_0000;
const MIDDLE: u64 = AREA + 32768;
/// Where the operands point that a case is not about.
const ELSEWHERE: u64 = AREA + 3072;

fn general(number: usize) -> Register {
    Register::RAX + number as u32
}

/// The bytes before the opcode, for every encoding of which this processor has any instruction.
fn openings() -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    for (wide, pp) in (0..8).map(|bits: u8| (bits >> 2, bits & 3)) {
        let (prefix, rex): (&[u8], &[u8]) =
            ([&[][..], &[0x66], &[0xf3], &[0xf2]][usize::from(pp)], if wide == 1 { &[0x48] } else { &[] });
        all.extend([&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]].map(|map| [prefix, rex, map].concat()));
        for (map, length) in (1..4).flat_map(|map| [(map, 0), (map, 1)]) {
            all.push(vec![0xc4, 0xe0 | map, wide << 7 | 0x78 | length << 2 | pp]);
        }
        for (map, last) in
            (1..7).flat_map(|map| [0x08, 0x09, 0x19, 0x29, 0x39, 0x49, 0x59].map(|last| (map, last)))
        {
            all.extend(
                is_x86_feature_detected!("avx512f")
                    .then(|| vec![0x62, 0xf0 | map, wide << 7 | 0x7c | pp, last]),
            );
        }
    }
    all
}

/// Whether an instruction would leave the case in a way that the program cannot come back from, or is the kernel's to
/// carry out.
fn is_left_out(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let sets_segment = instruction.op0_register().is_segment_register();
    let is_near_flow =
        matches!(instruction.code(), Code::Call_rm64 | Code::Jmp_rm64 | Code::Retnq | Code::Retnq_imm16);
    instruction.is_privileged()
        || sets_segment
        || instruction.flow_control() != FlowControl::Next && !is_near_flow
        || matches!(instruction.mnemonic(), Lfs | Lgs | Lss | Popf | Popfq | Sgdt | Sidt | Sldt | Str | Smsw)
        || matches!(instruction.mnemonic(), Monitor | Monitorx | Umonitor | Xrstor | Xrstor64)
}

/// One instruction of each form that has an operand in memory, whether or not it accesses that.
fn forms() -> Vec<Instruction> {
    let (mut found, mut factory) = (BTreeMap::new(), InstructionInfoFactory::new());
    for opening in openings() {
        for (opcode, register) in (0..=255).flat_map(|opcode| (0..8).map(move |register| (opcode, register)))
        {
            // The operand is [rbx], or [rbx + xmm4] in a gather. A second try is for the forms without one.
            for rest in [[register << 3 | 4, 0x23], [0xc0 | register << 3 | 1, 0]] {
                let bytes = [&opening[..], &[opcode], &rest, &[1; 8]].concat();
                let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
                let has_operand = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
                let repeats = instruction.is_string_instruction() && instruction.has_rep_prefix();
                let key = (
                    instruction.code(),
                    has_operand,
                    repeats,
                    instruction.is_broadcast(),
                    instruction.op_mask(),
                );
                if !instruction.is_invalid()
                    && !found.contains_key(&key)
                    && !is_left_out(&instruction)
                    && (has_operand || !factory.info(&instruction).used_memory().is_empty())
                {
                    found.insert(key, instruction);
                }
            }
        }
    }
    found.into_values().collect()
}

/// One instruction, and the values of the general registers before it.
struct Case {
    instruction: Instruction,
    registers: [u64; 16],
    /// The register from which the thread pointer must be subtracted.
    thread_relative: Option<Register>,
}

impl Case {
    /// Chooses a way in which the explicit operand comes to `target`.
    fn address(&mut self, target: u64, random: &mut Random) {
        let (it, base, index) = (&mut self.instruction, random.below(16), random.below(16));
        let is_absolute = it.memory_base() == Register::None;
        let way = if is_absolute { 0 } else { random.below(8).max(if it.is_vsib() { 3 } else { 0 }) };
        let displacement = random.pick(&[0, 8, -64, 0x1000, -0x12340]) as u64;
        let (mut rest, narrow) = (target.wrapping_sub(displacement), |number| Register::EAX + number as u32);
        it.set_memory_displacement64(displacement);
        it.set_memory_displ_size(8);
        it.set_memory_base(if way == 3 { narrow(base) } else { general(base) });
        if way < 3 {
            it.set_memory_base(if way == 0 { Register::None } else { Register::RIP });
            it.set_memory_displacement64(target);
            return it.set_memory_displ_size(if way == 0 && !is_absolute {
                8
            } else {
                it.memory_displ_size()
            });
        } else if way > 5 && index != base && index != 4 && !it.is_vsib() {
            it.set_memory_index(general(index));
            it.set_memory_index_scale(1 << random.below(4));
            rest -= self.registers[index] * u64::from(it.memory_index_scale());
        } else if way == 4 {
            it.set_segment_prefix(Register::FS);
            self.thread_relative = Some(general(base));
        } else if way == 3 {
            it.set_memory_displacement64(u64::from(displacement as u32));
            it.set_memory_displ_size(4);
            rest |= 0xdead << 32;
        }
        self.registers[base] = rest;
    }

    fn assemble(&self, at: u64) -> Option<Vec<u8>> {
        let set =
            |(number, &value): (usize, &u64)| Instruction::with2(Code::Mov_r64_imm64, general(number), value);
        let mut code = self.registers.iter().enumerate().map(set).collect::<Result<Vec<_>, _>>().ok()?;
        let self_pointer = MemoryOperand::new(Register::None, Register::None, 1, 0, 8, false, Register::FS);
        code.extend(
            self.thread_relative
                .map(|base| Instruction::with2(Code::Sub_r64_rm64, base, self_pointer).unwrap()),
        );
        // The flags are the same in every run.
        code.push(Instruction::with2(Code::Cmp_rm64_r64, Register::RAX, Register::RAX).ok()?);
        code.extend([self.instruction, Instruction::with_branch(Code::Jmp_rel32_64, CASES).ok()?]);
        let (mut encoder, mut next) = (Encoder::new(64), at);
        for instruction in &code {
            next += encoder.encode(instruction, next).ok()? as u64;
        }
        let mut bytes = encoder.take_buffer();
        bytes.resize(CASE_SIZE, 0xcc);
        Some(bytes)
    }
}

/// The case in which the operand number `aimed` of `form` begins or ends at the middle.
fn case_of(form: &Instruction, aimed: usize, ends: bool, random: &mut Random) -> Case {
    let used = InstructionInfoFactory::new().info(form).used_memory().to_vec();
    let mut case = Case {
        instruction: *form,
        registers: std::array::from_fn(|_| 1 + random.below(7) as u64),
        thread_relative: None,
    };
    case.registers[4] = ELSEWHERE;
    let is_repeated = form.is_string_instruction() && form.has_rep_prefix();
    let (count, has_operand) = (case.registers[1], form.op_kinds().any(|kind| kind == OpKind::Memory));
    let target = |index: usize| {
        let size = used
            .get(index)
            .filter(|_| !is_repeated)
            .map_or(form.memory_size(), UsedMemory::memory_size)
            .size();
        let len = if is_repeated { size as u64 * count } else { size.max(1) as u64 };
        if index == aimed { MIDDLE - u64::from(ends) * len } else { ELSEWHERE }
    };
    let is_explicit = |memory: &UsedMemory| has_operand && memory.base() == form.memory_base();
    for (index, memory) in used.iter().enumerate().filter(|(_, memory)| !is_explicit(memory)) {
        case.registers[memory.base().full_register().number()] =
            target(index).wrapping_sub(memory.displacement());
    }
    if form.mnemonic() == Mnemonic::Xlatb {
        (case.registers[0], case.registers[3]) = (0, target(0));
    } else if has_operand {
        case.address(target(used.iter().position(is_explicit).unwrap_or(0)), random);
    }
    case
}

/// The instructions of all the cases, each with whether its operand ends at the middle, and their code.
fn cases(random: &mut Random) -> (Vec<(Instruction, bool)>, Vec<u8>) {
    let (mut instructions, mut code) = (Vec::new(), Vec::new());
    for form in forms() {
        let operands = InstructionInfoFactory::new().info(&form).used_memory().len().max(1);
        for (aimed, ends) in (0..operands).flat_map(|aimed| [(aimed, false), (aimed, true)]) {
            let at = CASES + (CASE_SIZE + code.len()) as u64;
            // Some registers cannot be encoded together.
            let mut tries = (0..100).map(|_| case_of(&form, aimed, ends, random));
            let (instruction, bytes) = tries
                .find_map(|case| Some((case.instruction, case.assemble(at)?)))
                .unwrap_or_else(|| panic!("{form}"));
            instructions.push((instruction, ends));
            code.extend(bytes);
        }
    }
    (instructions, code)
}

fn rows(ran: &Run) -> Vec<Vec<u64>> {
    assert_eq!(ran.status, 0, "{ran:#?}");
    ran.stdout.lines().map(|line| line.split(' ').map(|word| word.parse().unwrap()).collect()).collect()
}

/// For each case and each of the four watches, the new value of its last hit.
fn last_hits(ran: &Run, cases: usize) -> Vec<[Option<u64>; 4]> {
    let (mut found, mut current) = (vec![[None; 4]; cases], None);
    for hit in ran.all("hit") {
        match (hit["watch"].as_u64().unwrap() as usize, current) {
            (5, _) => current = hit["new"].as_u64(),
            (watch, Some(case)) => found[case as usize][watch - 1] = Some(hit["new"].as_u64().unwrap()),
            _ => {}
        }
    }
    found
}

/// Whether the watches that have `found` a hit are those that the manual gives for an operand at this side.
fn follows_manual(instruction: &Instruction, ends: bool, found: [Option<u64>; 4]) -> bool {
    let used = InstructionInfoFactory::new().info(instruction).used_memory().to_vec();
    let only_reads = used.iter().all(|memory| matches!(memory.access(), OpAccess::Read | OpAccess::CondRead));
    let is_flush =
        matches!(instruction.mnemonic(), Mnemonic::Clflush | Mnemonic::Clflushopt | Mnemonic::Clwb);
    let is_read = !used.is_empty() && !is_flush;
    instruction.is_save_restore_instruction()
        || (only_reads || is_flush)
            && found.map(|hit| hit.is_some()) == [false, false, is_read && ends, is_read && !ends]
}

#[test]
fn every_form_of_access_is_found_as_the_debug_registers_find_it() {
    if !has_perf("the program sets its own debug registers")
        || !has_feature("AVX2", "grep -q avx2 /proc/cpuinfo")
    {
        return;
    }
    let (scratch, (instructions, code)) =
        (Scratch::new(), cases(&mut Random(repeats("TRIPLINE_FIRST_SEED", 0))));
    scratch.write("cases", code);
    let sections = format!("--section-start=.cases={CASES:#x},--section-start=.area={AREA:#x}");
    scratch.sh(&format!("gcc -g -O1 -fno-builtin -static -Wl,{sections} -o forms $SRC/access_forms.c"));
    let program = scratch.path("forms");
    let by_processor = rows(&Run::of(Command::new(&program).arg("count")));
    let watches = ["area[32767]", "area[32768]", "area[32767]:rw", "area[32768]:rw", "current"];
    let ran = launch(tripline(&["watch", "--wide", "replay", "--depth", "1"]), &watches, &[&program]).clean();
    assert_eq!((ran.backends(), by_processor.len()), (vec!["replay"; 5], instructions.len()));

    let (mut faults, mut with_hits, mut by_manual) = (Vec::new(), 0, 0);
    let outcomes = by_processor.iter().zip(rows(&ran)).zip(last_hits(&ran, instructions.len()));
    for (&(instruction, ends), ((counted, printed), found)) in instructions.iter().zip(outcomes) {
        let expected = [0, 1, 2, 3].map(|watch| (counted[3 + watch] == 1).then_some(printed[1 + watch % 2]));
        with_hits += usize::from(expected != [None; 4]);
        if found != expected && follows_manual(&instruction, ends, found) {
            by_manual += 1;
        } else if found != expected {
            faults.push(format!("{:?} `{instruction}`: {found:?}, and not {expected:?}", instruction.code()));
        }
    }
    println!(
        "{} cases, of which {with_hits} have fired a debug register; {by_manual} follow the manual",
        instructions.len()
    );
    assert!(faults.is_empty() && with_hits > 2000 && by_manual < with_hits / 25, "{}", faults.join("\n"));
}
