//! Names bytes by the object that they lie in.

use crate::model::{Addr, AddrRange, Kind, Type};
use std::sync::Arc;

/// A variable, or what a pointer points to.
#[derive(Clone)]
pub struct Object {
    pub name: String,
    pub range: AddrRange,
    /// `None` without debug information.
    pub ty: Option<Arc<Type>>,
    pub reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Its name is a spec for `watch`.
    Global,
    Local,
    /// The name is the pointer's, and more of the same may follow the object.
    Pointee,
    /// The same for a pointer that only a caller has, and that may be stale.
    CallersPointee,
}

impl Reach {
    pub fn is_pointee(self) -> bool {
        matches!(self, Self::Pointee | Self::CallersPointee)
    }
}

/// The part of an object that holds some bytes.
#[derive(Clone, Debug)]
pub struct Place {
    pub name: String,
    /// `None` if they are not all of a member or an element.
    pub ty: Option<Arc<Type>>,
    /// They are, or lie in, an array of characters.
    pub is_text: bool,
    pub reach: Reach,
}

/// One member or element on the way down to a byte.
pub struct Level {
    path: String,
    pub range: AddrRange,
    pub ty: Arc<Type>,
    /// Another member has the same byte, as in a union.
    pub is_overlaid: bool,
    /// No member follows it in its struct. That holds for the whole object and for an element too.
    pub is_last: bool,
}

impl Level {
    pub fn is_array(&self) -> bool {
        matches!(self.ty.kind, Kind::Array { .. })
    }
}

fn is_empty_class(ty: &Type) -> bool {
    matches!(ty.kind, Kind::Record { .. }) && ty.size <= 1 && ty.visible_members().is_empty()
}

fn is_text(ty: &Type) -> bool {
    matches!(&ty.kind, Kind::Array { element, .. } if element.size == 1)
}

impl Object {
    fn called(&self, path: &str) -> String {
        match (self.reach.is_pointee(), path.strip_prefix('.')) {
            (true, Some(member)) => format!("{}->{member}", self.name),
            (true, None) if path.is_empty() => format!("*{}", self.name),
            (true, None) => format!("(*{}){path}", self.name),
            _ => format!("{}{path}", self.name),
        }
    }

    /// From the whole object down to the smallest part that holds `addr`.
    pub fn levels(&self, addr: Addr) -> Vec<Level> {
        let whole = self.ty.clone().filter(|_| self.range.contains(addr));
        let inside = |Level { path, range, ty, .. }: &Level| {
            let offset = addr - range.addr;
            let (mut is_overlaid, mut is_last) = (false, true);
            let (step, start, ty) = match &ty.kind {
                Kind::Array { element, .. } => {
                    let index = offset.checked_div(element.size)?;
                    (format!("[{index}]"), index * element.size, element.clone())
                }
                _ => {
                    let mut members = ty.visible_members();
                    // An empty class of C++ shares its byte with a real member.
                    members.retain(|member| !is_empty_class(&member.layout.ty));
                    let mut holders = members
                        .iter()
                        .filter(|it| (it.offset..it.offset + it.layout.byte_len()).contains(&offset));
                    let member = holders.next()?;
                    is_overlaid = holders.next().is_some();
                    is_last = members.iter().all(|other| other.offset <= member.offset);
                    (format!(".{}", member.name), member.offset, member.layout.ty.clone())
                }
            };
            Some(Level {
                path: format!("{path}{step}"),
                range: AddrRange { addr: range.addr + start, len: ty.size },
                ty,
                is_overlaid,
                is_last,
            })
        };
        let outermost =
            |ty| Level { path: String::new(), range: self.range, ty, is_overlaid: false, is_last: true };
        std::iter::successors(whole.map(outermost), inside).collect()
    }

    /// An array as its function's source calls it.
    pub fn describe(&self, array: &Level) -> String {
        let name = self.called(&array.path);
        format!("{} ({})", name.rsplit(['.', '>']).next().unwrap_or(&name), array.ty.name)
    }

    pub fn place(&self, range: AddrRange) -> Place {
        let levels = self.levels(range.addr);
        let holder = levels.iter().rfind(|level| level.range.intersection(range) == Some(range));
        let (path, start) = holder.map_or(("", self.range.addr), |level| (&level.path, level.range.addr));
        let name = match (holder.map(|level| &level.ty.kind), range.addr - start) {
            (Some(Kind::Array { element, .. }), offset)
                if element.size == 1 && range.len < holder.map_or(0, |it| it.range.len) =>
            {
                format!("{}[{offset}..{}]", self.called(path), offset + range.len)
            }
            (_, 0) => self.called(path),
            (_, offset) => format!("{}+{offset}", self.called(path)),
        };
        Place {
            name,
            ty: holder.filter(|level| level.range == range).map(|level| level.ty.clone()),
            is_text: levels.iter().any(|level| is_text(&level.ty)),
            reach: self.reach,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Member;

    /// `struct { char name[16]; void *head; char tag[4]; long len; } cache[2]` at 0x1000.
    fn cache() -> Object {
        let text = |len| Type::array_of(Type::new("char", 1, Kind::Char { signed: true }), Some(len));
        let member = |name: &str, offset: u64, ty| Member::at_bit(name.into(), 8 * offset, 0, ty);
        let members = vec![
            member("name", 0, text(16)),
            member("head", 16, Type::pointer_to(Type::void())),
            member("tag", 24, text(4)),
            member("len", 32, Type::new("long", 8, Kind::Int { signed: true })),
        ];
        let ty = Type::array_of(
            Type::new("struct c", 40, Kind::Record { members, virtual_bases: vec![] }),
            Some(2),
        );
        Object {
            name: "cache".into(),
            range: AddrRange { addr: at(0), len: 80 },
            ty: Some(ty),
            reach: Reach::Global,
        }
    }

    fn at(offset: u64) -> Addr {
        Addr::new(0x1000 + offset)
    }

    #[test]
    fn bytes_are_named_by_their_member_or_their_part_of_a_text() {
        let place = |offset, len| cache().place(AddrRange { addr: at(offset), len });
        assert_eq!((place(56, 8).name, place(56, 8).is_text), ("cache[1].head".into(), false));
        assert_eq!((place(8, 8).name, place(8, 8).is_text), ("cache[0].name[8..16]".into(), true));
    }
}
