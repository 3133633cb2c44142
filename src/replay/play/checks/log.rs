//! Reads the log that the routines in a translated replay have written, in the layout of `sys::check_code::record`.
//!
//! The replayed program could have overwritten the log, so a record that makes no sense is an error and never a panic.
//! Deciding what a record means is left to the caller.

use super::translator::Translator;
use crate::arch::{self, Instruction, Stage, translate};
use crate::model::{Access, Addr, AddrRange, Patch, Registers, Words};
use crate::sys::check_code::{arena, context, record, routine};
use std::rc::Rc;

/// An access by an ordinary instruction, which has one operand in memory.
pub struct PlainAccess {
    pub instruction: Rc<Instruction>,
    pub bytes: AddrRange,
    pub access: Access,
    pub patch: Patch,
}

impl PlainAccess {
    /// `window` is the memory at and around `addr` after the access, and `old` begins with what was at `addr` before.
    pub fn new(
        instruction: &Rc<Instruction>,
        addr: Addr,
        (start, window): (Addr, &[u8]),
        old: &[u8],
    ) -> Option<Self> {
        let operand = instruction.operands.first()?;
        let (bytes, len) = (AddrRange { addr, len: operand.width }, operand.width as usize);
        let mut patch = Patch { addr: start, old: window.into(), new: window.into() };
        patch
            .old
            .get_mut(addr.checked_offset_from(start)? as usize..)?
            .get_mut(..len)?
            .copy_from_slice(old.get(..len)?);
        Some(Self {
            instruction: instruction.clone(),
            bytes,
            access: Access::of(operand.reads, operand.writes)?,
            patch,
        })
    }
}

pub enum Logged<'a> {
    Access { access: PlainAccess, registers: Registers, stack: &'a [u8], follows_return: bool },
    AllocatorCall { registers: Registers, stack: &'a [u8] },
    AllocatorReturn(u64),
    ObjectHook { registers: Registers, stack: &'a [u8], header: u64 },
}

fn word(bytes: &[u8], offset: usize) -> Option<u64> {
    Words(bytes.get(offset..)?).next()
}

/// Parses the record at the start of `bytes`, and returns it with the bytes that follow it.
fn parse<'a>(
    bytes: &'a [u8],
    translator: &Translator,
    words: &[usize; 16],
) -> Option<(Logged<'a>, &'a [u8])> {
    let offset = translator.arena.offset(word(bytes, 0)?)?;
    let origin = translator.cache.origin(offset)?;
    if origin.stage == Stage::Calling(routine::RETURN) {
        return Some((
            Logged::AllocatorReturn(word(bytes, record::RESULT)?),
            bytes.get(record::RESULT + 8..)?,
        ));
    }
    let mut general = [0; arch::GENERAL_WORDS];
    words
        .iter()
        .zip(Words(bytes.get(record::REGISTERS..)?))
        .for_each(|(&index, value)| general[index] = value);
    let mut registers = arch::registers_from_kernel(general);
    (registers.pc, registers.flags) = (origin.pc.get(), word(bytes, record::FLAGS)?);
    let padded = |bytes: &'a [u8], len: u64| {
        Some((bytes.get(..len as usize)?, bytes.get((len as usize).next_multiple_of(8)..)?))
    };
    let (stack, rest) = padded(bytes.get(record::STACK..)?, word(bytes, record::STACK_LEN)?)?;
    if origin.stage == Stage::Calling(routine::CALL) {
        return Some((Logged::AllocatorCall { registers, stack }, rest));
    } else if origin.stage == Stage::Calling(routine::OBJECT) {
        return Some((Logged::ObjectHook { registers, stack, header: word(bytes, record::HEADER)? }, rest));
    }
    let (instruction, (addr, start)) = (translator.site(offset)?, (word(rest, 0)?, word(rest, 8)?));
    let (window, after) = padded(rest.get(record::WINDOW..)?, word(rest, 16)?)?;
    let access =
        PlainAccess::new(instruction, Addr::new(addr), (Addr::new(start), window), rest.get(record::OLD..)?)?;
    registers.pc = instruction.next?.get();
    Some((
        Logged::Access { access, registers, stack, follows_return: word(bytes, record::RETURNED)? != 0 },
        after,
    ))
}

/// Gives each record to `take`, and empties the log. Returns `None` if the log is damaged.
pub fn drain(translator: &mut Translator, mut take: impl FnMut(Logged)) -> Option<()> {
    let end = translator.arena.offset(translator.arena.word(context::CURSOR))?;
    let mut rest = translator.arena.shared.get(arena::LOG as usize..end as usize)?;
    if !rest.is_empty() {
        let words = std::array::from_fn(translate::register_word);
        while !rest.is_empty() {
            let logged;
            (logged, rest) = parse(rest, translator, &words)?;
            take(logged);
        }
        translator.arena.set_word(context::CURSOR, translator.arena.address(arena::LOG));
    }
    Some(())
}
