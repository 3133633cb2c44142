//! Translates DWARF expressions and location lists into [`Term`]s.
//!
//! A DWARF expression is a program for a stack machine. This module runs it symbolically, with a term in
//! place of each value. The result can then be evaluated for any thread or frame, or compiled to BPF. An
//! expression that branches, or that has an operation that is not supported, gives `None`, and its variable
//! counts as optimized out there.

mod typed;

use super::die::Die;
use crate::model::{Field, Input, Term};
use crate::symbols::{ElfBytes, FileRange};
use gimli::{AttributeValue, Encoding, Expression, Operation};
use typed::{TypedTerm, base_type};

/// The most nodes in one term. Real expressions have a handful of operations, but with `DW_OP_dup` a damaged
/// one could double its term at each step.
const MAX_TERM_SIZE: usize = 64;

/// Where a variable is.
///
/// An address that is a plain constant is a link-time address. In any other term, a link-time address has
/// `Input::LoadBias` added. The address of a thread-local is an offset from `Input::ThreadPointer`, as if its
/// file's TLS block started there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Memory(Term),
    Register(u16),
    /// The variable has no storage, but its value can be computed.
    Value(Term),
    /// The variable is split up. Each piece has its length in bytes, and a location unless it is optimized
    /// out.
    Pieces(Vec<(u64, Option<Location>)>),
}

impl Location {
    /// Recognizes a variable that only ever has two values, which clang stores as one byte. Returns the
    /// address of that byte, and the variable's values when the byte is 0 and when it is 1.
    pub fn as_flag(&self) -> Option<(u64, [u64; 2])> {
        let Self::Value(value) = self else { return None };
        let [(addr, Field { len: 1, .. })] = value.loads()[..] else { return None };
        let with = |byte| with_loads_as(value, byte).constant();
        Some((addr.constant()?, [with(0)?, with(1)?]))
    }

    /// Whether the variable, or a piece of it, starts at `addr`.
    pub fn starts_at(&self, addr: u64) -> bool {
        match self {
            Self::Memory(own) => own.constant() == Some(addr),
            Self::Pieces(pieces) => {
                pieces.iter().flat_map(|(_, piece)| piece).any(|piece| piece.starts_at(addr))
            }
            _ => self.as_flag().is_some_and(|(own, _)| own == addr),
        }
    }

    /// The inputs that are needed to evaluate this location.
    pub fn inputs(&self) -> Vec<Input> {
        let input = |term: &Term| if let Term::Input(input) = term { Some(*input) } else { None };
        match self {
            Self::Memory(term) | Self::Value(term) => term.subterms().into_iter().filter_map(input).collect(),
            Self::Register(number) => vec![Input::Register(*number)],
            Self::Pieces(pieces) => {
                pieces.iter().flat_map(|(_, piece)| piece).flat_map(Self::inputs).collect()
            }
        }
    }

    /// The address that this location stands for, when it is a frame base or a rule of the call frame
    /// information.
    pub(super) fn into_term(self) -> Option<Term> {
        match self {
            Self::Memory(term) | Self::Value(term) => Some(term),
            Self::Register(number) => Some(Term::Input(Input::Register(number))),
            Self::Pieces(_) => None,
        }
    }
}

/// What an expression may refer to besides its own bytes.
struct Evaluation<'a> {
    encoding: Encoding,
    /// The entry that has the expression. Call frame information has none.
    die: Option<&'a Die<'a>>,
    frame_base: Option<&'a Term>,
    /// True if the top of the final stack is the value itself, and false if it is the value's address.
    is_value: bool,
}

/// The result of an expression that needs neither a unit nor a frame base, as in call frame information. The
/// stack starts with `initial` on it.
pub fn expression_term(
    expression: Expression<ElfBytes>,
    encoding: Encoding,
    initial: Option<Term>,
) -> Option<Term> {
    let context = Evaluation { encoding, die: None, frame_base: None, is_value: false };
    translate(expression, &context, initial)?.into_term()
}

fn translate(
    expression: Expression<ElfBytes>,
    context: &Evaluation,
    initial: Option<Term>,
) -> Option<Location> {
    let mut stack: Vec<TypedTerm> = initial.into_iter().map(TypedTerm::from).collect();
    let mut operations = expression.operations(context.encoding);
    let (mut result, mut pieces) = (None, Vec::new());
    while let Some(operation) = operations.next().ok()? {
        match operation {
            Operation::Piece { size_in_bits, bit_offset: None | Some(0) } if size_in_bits % 8 == 0 => {
                let location = result.take().or_else(|| stack.pop().map(|addr| in_memory(addr.term)));
                pieces.push((size_in_bits / 8, location));
            }
            // Only `DW_OP_piece` may follow an operation that gives a whole location.
            _ if result.is_some() => return None,
            Operation::Register { register } => result = Some(Location::Register(register.0)),
            Operation::StackValue => result = Some(Location::Value(stack.pop()?.term)),
            Operation::ImplicitValue { data } => {
                let word = |chunk: &[u8]| (chunk.len() as u64, Some(Location::Value(little_endian(chunk))));
                let mut words: Vec<_> = data.bytes().chunks(8).map(word).collect();
                result = if words.len() == 1 { words.remove(0).1 } else { Some(Location::Pieces(words)) };
            }
            Operation::Nop => {}
            Operation::Drop => _ = stack.pop()?,
            Operation::Rot => {
                let (top, below) = (stack.pop()?, stack.len().checked_sub(2)?);
                stack.insert(below, top);
            }
            other => {
                let value = pushed_by(other, &mut stack, context)?;
                if value.term.subterms().len() > MAX_TERM_SIZE {
                    return None;
                }
                stack.push(value);
            }
        }
    }
    let locate = if context.is_value { Location::Value } else { in_memory };
    let whole = || result.or_else(|| Some(locate(stack.pop()?.term)));
    if pieces.is_empty() { whole() } else { Some(Location::Pieces(pieces)) }
}

/// The value that `operation` pushes, after it has taken its operands from `stack`.
fn pushed_by(
    operation: Operation<ElfBytes>,
    stack: &mut Vec<TypedTerm>,
    context: &Evaluation,
) -> Option<TypedTerm> {
    let ty = |offset| base_type(context.die, offset);
    Some(match operation {
        Operation::Address { address } => Term::Input(Input::LoadBias).plus(address).into(),
        Operation::AddressIndex { index } => {
            Term::Input(Input::LoadBias).plus(context.die?.unit_ref().address(index).ok()?).into()
        }
        Operation::ConstantIndex { index } => {
            Term::Const(context.die?.unit_ref().address(index).ok()?).into()
        }
        Operation::UnsignedConstant { value } => Term::Const(value).into(),
        Operation::SignedConstant { value } => Term::Const(value as u64).into(),
        Operation::TypedLiteral { base_type, value } => {
            TypedTerm::from_bits(little_endian(value.bytes()), ty(base_type)?)
        }
        Operation::RegisterOffset { register, offset, base_type } => {
            TypedTerm::from_bits(Term::Input(Input::Register(register.0)).plus(offset as u64), ty(base_type)?)
        }
        Operation::FrameOffset { offset } => context.frame_base?.clone().plus(offset as u64).into(),
        Operation::EntryValue { expression } => {
            let mut inner = Expression(expression).operations(context.encoding);
            let (register, ty) = match (inner.next().ok()??, inner.next().ok()?) {
                (Operation::Register { register }, None) => (register, None),
                (Operation::RegisterOffset { register, offset: 0, base_type }, None) => {
                    (register, ty(base_type)?)
                }
                _ => return None,
            };
            TypedTerm::from_bits(Term::Input(Input::Passed(register.0.try_into().ok()?)), ty)
        }
        Operation::PushObjectAddress => Term::Input(Input::Object).into(),
        Operation::CallFrameCFA => Term::Input(Input::FrameAddress).into(),
        Operation::TLS => {
            Term::Input(Input::ThreadPointer).plus(as_linked(stack.pop()?.term).constant()?).into()
        }
        Operation::Deref { size: size @ (1 | 2 | 4 | 8), base_type, .. } => {
            let bits = Term::Load { addr: as_linked(stack.pop()?.term).into(), field: Field::unsigned(size) };
            TypedTerm::from_bits(bits, ty(base_type)?)
        }
        Operation::Convert { base_type } => stack.pop()?.convert(ty(base_type)?),
        Operation::Reinterpret { base_type } => TypedTerm::from_bits(stack.pop()?.term, ty(base_type)?),
        Operation::Swap => stack.remove(stack.len().checked_sub(2)?),
        Operation::Pick { index } => stack.iter().rev().nth(index.into())?.clone(),
        Operation::Neg | Operation::Not | Operation::Abs | Operation::PlusConstant { .. } => {
            stack.pop()?.unary(&operation)?
        }
        _ => {
            let right = stack.pop()?;
            TypedTerm::binary(&operation, stack.pop()?, right)?
        }
    })
}

fn little_endian(bytes: &[u8]) -> Term {
    Term::Const(bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)))
}

/// Replaces every load in `term` with the constant `value`.
pub fn with_loads_as(term: &Term, value: u64) -> Term {
    term.replaced(&|part| matches!(part, Term::Load { .. }).then_some(Term::Const(value)))
}

/// Reduces an address that depends only on the load bias to its link-time constant. Any other is unchanged.
fn as_linked(addr: Term) -> Term {
    let unmoved = addr.replaced(&|term| (*term == Term::Input(Input::LoadBias)).then_some(Term::Const(0)));
    if unmoved.constant().is_some() { unmoved } else { addr }
}

fn in_memory(addr: Term) -> Location {
    Location::Memory(as_linked(addr))
}

/// The location of a variable that does not depend on a frame or on the program counter.
pub fn fixed_location(die: &Die) -> Option<Location> {
    locate(die, die.value(gimli::DW_AT_location)?.exprloc_value()?, None)
}

fn locate(die: &Die, expression: Expression<ElfBytes>, frame_base: Option<&Term>) -> Option<Location> {
    let context =
        Evaluation { encoding: die.unit.unit.encoding(), die: Some(die), frame_base, is_value: false };
    translate(expression, &context, None)
}

/// Each location that `attribute` gives, with the code in which it holds; `None` means everywhere.
pub fn locations(
    die: &Die,
    attribute: gimli::DwAt,
    frame_base: Option<&Term>,
) -> Vec<(Option<FileRange>, Location)> {
    let Some(value) = die.value(attribute) else { return Vec::new() };
    if let AttributeValue::Exprloc(expression) = value {
        return Vec::from_iter(locate(die, expression, frame_base).map(|location| (None, location)));
    }
    let lists = die.unit_ref().attr_locations(value).ok().flatten().into_iter();
    let entries = lists.flat_map(|mut list| std::iter::from_fn(move || list.next().ok()?));
    let located = entries.filter_map(|entry| {
        let code = FileRange::between(entry.range.begin, entry.range.end);
        Some((Some(code), locate(die, entry.data, frame_base)?))
    });
    located.collect()
}

/// The value that the expression in `attribute` computes.
pub fn value(die: &Die, attribute: gimli::DwAt, frame_base: Option<&Term>) -> Option<Term> {
    let context =
        Evaluation { encoding: die.unit.unit.encoding(), die: Some(die), frame_base, is_value: true };
    translate(die.value(attribute)?.exprloc_value()?, &context, None)?.into_term()
}
