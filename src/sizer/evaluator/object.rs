//! A part of an expression with its type and its whereabouts, and how to read it.

use crate::model::{
    AddrRange, BinaryOp, Environment, Error, Every, Field, Input, Kind, Layout, Member, Moment, Number,
    Result, SizeSource, Span, Term, Type, Value,
};
use std::sync::Arc;

/// The most that `print` reads.
const MAX_PRINTED_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug)]
pub struct Object {
    pub(super) layout: Layout,
    pub(super) storage: Storage,
    pub(super) size_source: SizeSource,
    /// It was named by a reference.
    pub(super) is_referent: bool,
    /// It stands for one in each element of these arrays, and is the first. Each has its subscript's span.
    pub(super) every: Vec<(Span, Every)>,
}

#[derive(Clone, Debug)]
pub(super) enum Storage {
    /// At this address.
    Memory(Term),
    /// This far into `old` or `new`.
    Watched(Moment, u64),
    /// Nowhere: this is its value.
    Computed(Term),
    /// Split up. Each piece has its length, and no storage if it is optimized out.
    Pieces(Vec<(u64, Option<Storage>)>),
    Text(Vec<u8>),
    Comm,
}

/// The low bytes of a register, as a value of type `ty`.
pub(super) fn fitted(value: Term, ty: &Type) -> Term {
    match ty.number() {
        Some(Number::Float32) => value.convert(Number::ADDRESS, Number::Int { bits: 32, signed: false }),
        Some(number) if !number.is_float() => value.convert(Number::ADDRESS, number),
        _ => value,
    }
}

impl Storage {
    /// Where the `len` bytes at `offset` are, for what may not be in memory.
    fn narrowed(&self, offset: u64, len: u64) -> Option<Self> {
        let end = offset.checked_add(len)?;
        match self {
            Self::Memory(addr) => Some(Self::Memory(addr.clone().plus(offset))),
            Self::Computed(value) if offset < 8 && end <= 8 => {
                let bits = Term::Const(8 * offset);
                Some(Self::Computed(Term::binary(BinaryOp::ShiftRight, Number::ADDRESS, value.clone(), bits)))
            }
            Self::Pieces(pieces) => {
                let (mut inside, mut start) = (Vec::new(), 0u64);
                for (size, storage) in pieces {
                    let (from, to) = (offset.max(start), end.min(start.saturating_add(*size)));
                    if from < to {
                        let part = storage.as_ref().and_then(|it| it.narrowed(from - start, to - from));
                        inside.push((to - from, part));
                    }
                    start = start.saturating_add(*size);
                }
                match &inside[..] {
                    [] => None,
                    [(size, only)] if *size == len => only.clone(),
                    _ => Some(Self::Pieces(inside)),
                }
            }
            _ => None,
        }
    }
}

impl Object {
    pub(super) fn new(layout: Layout, storage: Storage, size_source: SizeSource) -> Self {
        Self { layout, storage, size_source, is_referent: false, every: Vec::new() }
    }

    pub(super) fn at(addr: Term, ty: Arc<Type>, size_source: SizeSource) -> Self {
        Self::new(ty.into(), Storage::Memory(addr), size_source)
    }

    pub(super) fn computed(value: Term, ty: Arc<Type>) -> Self {
        Self::new(ty.into(), Storage::Computed(value), SizeSource::Dwarf)
    }

    pub(super) fn number(value: Term, number: Number) -> Self {
        Self::computed(value, Type::of_number(number))
    }

    pub fn integer(value: i64) -> Self {
        Self::number(Term::Const(value as u64), Number::LONG)
    }

    pub fn address(addr: u64) -> Self {
        Self::computed(Term::Const(addr), Type::pointer_to(Type::void()))
    }

    /// The characters of text that is known now.
    pub fn text(&self) -> Option<&[u8]> {
        if let Storage::Text(text) = &self.storage { Some(text) } else { None }
    }

    /// The entry for it in the script's map with this index, as that will be at each hit.
    pub fn as_key_of(&self, map: usize) -> Result<Self> {
        match self.scalar() {
            Ok((key, number)) if !number.is_float() && self.ty().number().is_some() => {
                Ok(Self::number(Term::Entry { map, key: key.into() }, Number::LONG))
            }
            _ => Err(Error::new("in a watch's condition, a key must be a whole number or a pointer")
                .with_hint("test it with `if` in the watch's block")),
        }
    }

    /// The same bytes, with every whole number in them shown as an address is.
    pub fn in_hex(self) -> Self {
        match self.storage {
            Storage::Text(_) => self,
            _ => Self { layout: self.layout.in_hex(), ..self },
        }
    }

    /// The value and kind of a number that is known now.
    pub fn constant(&self) -> Option<(u64, Number)> {
        let Storage::Computed(Term::Const(value)) = self.storage else { return None };
        Some((value, self.ty().number()?))
    }

    /// An object of the same type whose value is `input`.
    pub fn with_value_of(&self, input: Input) -> Self {
        Self::computed(Term::Input(input), self.ty().clone())
    }

    pub(super) fn characters(storage: Storage, len: u64) -> Self {
        let ty = Type::array_of(Type::new("char", 1, Kind::Char { signed: false }), Some(len));
        Self::new(ty.into(), storage, SizeSource::Explicit)
    }

    pub(super) fn ty(&self) -> &Arc<Type> {
        &self.layout.ty
    }

    pub(super) fn describe(&self) -> String {
        match self.ty().kind {
            Kind::Untyped => format!("{} bytes without a type", self.ty().size),
            _ => format!("`{}`", self.ty().name),
        }
    }

    /// The bytes at `offset`, read as `field`.
    pub(super) fn read(&self, offset: u64, field: Field) -> Option<Term> {
        match &self.storage {
            _ if !self.every.is_empty() => None,
            Storage::Memory(addr) => Some(Term::Load { addr: addr.clone().plus(offset).into(), field }),
            Storage::Watched(moment, start) => {
                Some(Term::Watched { moment: *moment, offset: start + offset, field })
            }
            Storage::Pieces(_) => match self.storage.narrowed(offset, field.len.into())? {
                Storage::Memory(addr) => Some(Term::Load { addr: addr.into(), field }),
                Storage::Computed(value) if field.bits.is_none() => {
                    Some(value.convert(Number::ADDRESS, field.extraction().1))
                }
                _ => None,
            },
            Storage::Comm if offset < 16 => {
                let word = Term::Input(Input::CommWord(offset as u8 / 8));
                let shifted =
                    Term::binary(BinaryOp::ShiftRight, Number::ADDRESS, word, Term::Const(offset % 8 * 8));
                Some(shifted.convert(Number::ADDRESS, field.extraction().1))
            }
            _ => None,
        }
    }

    /// A part of this object, `offset` bytes in.
    pub(super) fn part(&self, offset: Term, layout: Layout) -> Result<Self> {
        let storage = match (&self.storage, offset.constant()) {
            (Storage::Memory(addr), _) => Storage::Memory(addr.clone().plus_term(offset)),
            (Storage::Watched(moment, start), Some(offset)) => {
                Storage::Watched(*moment, start.wrapping_add(offset))
            }
            (storage, Some(offset)) if let Some(part) = storage.narrowed(offset, layout.byte_len()) => {
                match part {
                    Storage::Computed(value) if layout.bits.is_none() => {
                        Storage::Computed(fitted(value, &layout.ty))
                    }
                    Storage::Computed(_) => Storage::Pieces(vec![(layout.byte_len(), Some(part))]),
                    part => part,
                }
            }
            (Storage::Pieces(_), Some(_)) => {
                return Err(Error::new("this part is optimized out").with_hint("build with -O0 or -Og"));
            }
            _ => {
                let error = Error::new("this is not in memory, so a part of it cannot be taken this way");
                return Err(error.with_hint("use a variable that is in memory, or a constant index"));
            }
        };
        Ok(Self { every: self.every.clone(), ..Self::new(layout, storage, self.size_source) })
    }

    /// The value as a number. An array or a function stands for its address.
    pub(super) fn scalar(&self) -> Result<(Term, Number)> {
        self.check_single()?;
        let value = match (&self.storage, &self.ty().kind, self.ty().number()) {
            (Storage::Memory(addr), Kind::Array { .. } | Kind::Function, _) => {
                Some((addr.clone(), Number::ADDRESS))
            }
            (Storage::Computed(value), _, Some(number)) => Some((value.clone(), number)),
            (_, _, Some(number)) if let Some([unset, set]) = self.layout.flag => {
                let step = Term::Const(set.wrapping_sub(unset));
                let scaled = |byte| Term::binary(BinaryOp::Multiply, Number::ADDRESS, byte, step).plus(unset);
                self.read(0, Field::unsigned(1)).map(|byte| (fitted(scaled(byte), self.ty()), number))
            }
            (_, _, Some(number)) => {
                let field = Field {
                    len: self.layout.byte_len() as u8,
                    bits: self.layout.bits,
                    signed: number.is_signed(),
                    is_unwatched: false,
                };
                // C widens a narrow bit-field to int, whatever its declared sign.
                let number =
                    if self.layout.bits.is_some_and(|bits| bits.width < 32) { Number::INT } else { number };
                self.read(0, field).map(|value| (value, number))
            }
            _ => None,
        };
        value.ok_or_else(|| {
            if matches!(self.storage, Storage::Pieces(_)) && self.ty().number().is_some() {
                return Error::new("this is partly optimized out").with_hint("build with -O0 or -Og");
            }
            let hint = match self.ty().kind {
                Kind::Record { .. } => "use one of its members, as in `new.len`",
                Kind::Array { .. } => {
                    "use one of its elements, or compare text with a string in double quotes"
                }
                _ => "watch a part that is 1, 2, 4 or 8 bytes long, or cast it",
            };
            Error::new(format!("{} cannot be used as a number", self.describe())).with_hint(hint)
        })
    }

    /// 1 if the value is not zero, otherwise 0.
    pub(super) fn truth(&self) -> Result<Term> {
        Ok(match self.scalar()? {
            (value @ Term::Binary { op, .. }, _)
                if op.compares() || matches!(op, BinaryOp::And | BinaryOp::Or) =>
            {
                value
            }
            (value, number) => Term::binary(BinaryOp::NotEqual, number, value, Term::Const(0)),
        })
    }

    /// Refuses to use what `[*]` gives as one value.
    pub(super) fn check_single(&self) -> Result<()> {
        let Some(&(span, _)) = self.every.last() else { return Ok(()) };
        let hint = "such a place can be watched, but not read or followed as a pointer; choose one element";
        Err(Error::new("this stands for many elements, and has no one value").with_hint(hint).at(span))
    }

    pub(super) fn member(&self, member: &Member) -> Result<Self> {
        self.part(Term::Const(member.offset), member.layout.clone())
    }

    pub(super) fn named_member(&self, name: &str) -> Option<Self> {
        self.member(self.ty().visible_members().iter().find(|member| member.name == name)?).ok()
    }

    /// Where it is now, if that is in memory.
    pub fn bytes(&self, env: &dyn Environment) -> Option<(AddrRange, Layout)> {
        let Storage::Memory(addr) = &self.storage else { return None };
        Some((AddrRange { addr: addr.address(env)?, len: self.layout.byte_len() }, self.layout.clone()))
    }

    /// The one register that its value comes from, if there is one.
    pub fn register(&self) -> Option<u16> {
        let Storage::Computed(value) = &self.storage else { return None };
        let mut inputs =
            value.subterms().into_iter().filter(|it| matches!(it, Term::Input(_) | Term::Load { .. }));
        match (inputs.next()?, inputs.next()) {
            (Term::Input(Input::Register(number)), None) => Some(*number),
            _ => None,
        }
    }

    /// The object as it is now, for `print`.
    pub fn value(&self, env: &dyn Environment) -> Result<Value> {
        let unreadable = || {
            Error::new("the value cannot be read now").with_hint(
                "it may be optimized out, a pointer may be null, an index may be past the end, \
                 or the target may have ended or be running",
            )
        };
        self.check_single()?;
        if let Kind::Described(_) = self.ty().kind {
            return super::subscripts::as_it_is_now(self, env)?.value(env);
        }
        let len = self.layout.byte_len();
        let bytes: Vec<Option<u8>> = match &self.storage {
            Storage::Text(text) => return Ok(Value::text(text)),
            Storage::Memory(addr) if matches!(self.ty().kind, Kind::Function) => {
                return addr.evaluate(env).map(Value::Pointer).ok_or_else(unreadable);
            }
            Storage::Computed(term) => {
                term.evaluate(env).ok_or_else(unreadable)?.to_le_bytes().map(Some).to_vec()
            }
            _ if len > MAX_PRINTED_BYTES => {
                let error =
                    Error::new(format!("this is {len} bytes, and at most {MAX_PRINTED_BYTES} are printed"));
                return Err(error.with_hint("print a member, or a slice such as `[0..16]`"));
            }
            _ => (0..len)
                .map(|offset| Some(self.read(offset, Field::unsigned(1))?.evaluate(env)? as u8))
                .collect(),
        };
        Some(Value::decode(&self.layout, &bytes))
            .filter(|value| *value != Value::Unknown)
            .ok_or_else(unreadable)
    }

    /// For an array of `unsigned char`, which may be data and no text: the bytes after its first zero that
    /// are not zero, each with its index.
    pub fn bytes_after_text(&self, env: &dyn Environment) -> Vec<(u64, u8)> {
        let Kind::Array { element, .. } = &self.ty().kind else { return Vec::new() };
        let is_data = matches!(element.kind, Kind::Char { signed: false }) && element.name != "char";
        let byte = |index| Some((index, self.read(index, Field::unsigned(1))?.evaluate(env)? as u8));
        let bytes = (0..if is_data { self.ty().size } else { 0 }).map_while(byte);
        bytes.skip_while(|&(_, byte)| byte != 0).filter(|&(_, byte)| byte != 0).collect()
    }

    /// The object's present value as a constant, for a script variable.
    pub fn captured(self, env: &dyn Environment) -> Result<Self> {
        let is_array = matches!(self.ty().kind, Kind::Array { .. });
        match self.value(env)? {
            Value::Text(text) => Ok(Self::characters(Storage::Text(text.clone().into()), text.len() as u64)),
            _ if is_array => {
                Err(Error::new("a script variable cannot hold an array")
                    .with_hint("store its address with `&`"))
            }
            _ => Ok(Self::computed(Term::Const(self.scalar()?.0.evaluate(env).unwrap_or(0)), self.layout.ty)),
        }
    }
}
