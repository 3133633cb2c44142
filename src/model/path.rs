//! The way from a value down to a part of it.

use super::{Kind, Type};
use std::fmt;
use std::sync::Arc;

/// Elements count from 0 here, whatever the bounds of their array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Member(String),
    Index(u64),
    /// The end is excluded.
    Range(u64, u64),
    /// Into bytes without a type.
    Offset(u64),
}

/// As in C.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Member(name) => write!(f, ".{name}"),
            Self::Index(index) => write!(f, "[{index}]"),
            Self::Range(from, to) => write!(f, "[{from}..{to}]"),
            Self::Offset(offset) => write!(f, "+{offset}"),
        }
    }
}

/// A member, an element or a slice of some value.
pub struct Holder {
    pub path: Vec<Step>,
    pub offset: u64,
    pub ty: Arc<Type>,
}

impl Holder {
    /// The smallest one that holds `len` bytes at `offset` in a value of type `ty`.
    pub fn of(ty: &Arc<Type>, offset: u64, len: u64) -> Self {
        let mut holder = Self { path: Vec::new(), offset: 0, ty: ty.clone() };
        while let Some((step, start, inner)) = holder.step(offset - holder.offset, len) {
            let is_last = matches!(step, Step::Range(..));
            holder.path.push(step);
            (holder.offset, holder.ty) = (holder.offset + start, inner);
            if is_last {
                break;
            }
        }
        holder
    }

    fn step(&self, offset: u64, len: u64) -> Option<(Step, u64, Arc<Type>)> {
        let Kind::Array { element, .. } = &self.ty.kind else {
            let holds = |start: u64, size: u64| start <= offset && offset - start + len <= size;
            let mut members = self.ty.visible_members().into_iter();
            let member =
                members.find(|it| it.layout.bits.is_none() && holds(it.offset, it.layout.ty.size))?;
            return Some((Step::Member(member.name), member.offset, member.layout.ty));
        };
        let size = element.size.max(1);
        let (from, to) = (offset / size, (offset + len).div_ceil(size));
        Some(match to - from {
            1 => (Step::Index(from), from * size, element.clone()),
            count => (Step::Range(from, to), from * size, self.ty.slice(element, from, count)),
        })
    }
}
