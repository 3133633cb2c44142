//! Names bytes by the object that they lie in, and sees when a write has run off an array to reach them.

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
    fn is_pointee(self) -> bool {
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
    /// The array of characters that the member before them is, as "name (char[16])".
    pub follows: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overrun {
    /// Such as "past the end of name (char[16])".
    pub words: String,
    /// Otherwise it could also be a copy of a whole struct that begins with that array.
    pub is_certain: bool,
}

/// One member or element on the way down to a byte.
struct Level {
    path: String,
    range: AddrRange,
    ty: Arc<Type>,
}

fn is_text(ty: &Type) -> bool {
    matches!(&ty.kind, Kind::Array { element, .. } if element.size == 1)
}

fn is_array(level: &&Level) -> bool {
    matches!(level.ty.kind, Kind::Array { .. })
}

fn without_indexes(path: &str) -> String {
    path.split(['[', ']']).step_by(2).collect()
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
    fn levels(&self, addr: Addr) -> Vec<Level> {
        let whole = self.ty.clone().filter(|_| self.range.contains(addr));
        let inside = |Level { path, range, ty }: &Level| {
            let offset = addr - range.addr;
            let (step, start, ty) = match &ty.kind {
                Kind::Array { element, .. } => {
                    let index = offset.checked_div(element.size)?;
                    (format!("[{index}]"), index * element.size, element.clone())
                }
                _ => {
                    let mut members = ty.visible_members().into_iter();
                    let member =
                        members.find(|it| (it.offset..it.offset + it.layout.byte_len()).contains(&offset))?;
                    (format!(".{}", member.name), member.offset, member.layout.ty)
                }
            };
            Some(Level {
                path: format!("{path}{step}"),
                range: AddrRange { addr: range.addr + start, len: ty.size },
                ty,
            })
        };
        std::iter::successors(whole.map(|ty| Level { path: String::new(), range: self.range, ty }), inside)
            .collect()
    }

    /// An array as its function's source calls it.
    fn describe(&self, array: &Level) -> String {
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
        // Padding may lie between the two.
        let before = (1..=8)
            .map(|back| self.levels(range.addr.saturating_sub(back)))
            .find(|it| it.last().is_some_and(|it| it.ty.number().is_some()));
        let follows =
            before.iter().flatten().rfind(|level| is_text(&level.ty) && !level.range.contains(range.addr));
        Place {
            name,
            ty: holder.filter(|level| level.range == range).map(|level| level.ty.clone()),
            is_text: levels.iter().any(|level| is_text(&level.ty)),
            reach: self.reach,
            follows: follows.map(|array| self.describe(array)),
        }
    }

    /// For a write that began at `start`, in this object, and has reached `addr`. One that `is_sweep` has
    /// written all between. Any other was indexed, and a compiler may index one array from the start of another.
    pub fn overrun(&self, start: Addr, addr: Addr, is_sweep: bool) -> Option<Overrun> {
        let (from, to) = (self.levels(start), self.levels(addr));
        let side = if addr < start { "before the start" } else { "past the end" };
        let overrun = |what, is_certain| Some(Overrun { words: format!("{side} of {what}"), is_certain });
        let Some(array) = from.iter().rfind(is_array).filter(|array| !array.range.contains(addr)) else {
            let has_left = is_sweep && !self.reach.is_pointee() && !self.range.contains(addr);
            return overrun(format!("{} ({} bytes)", self.name, self.range.len), true).filter(|_| has_left);
        };
        let same_member = to
            .last()
            .zip(from.last())
            .is_some_and(|(a, b)| without_indexes(&a.path) == without_indexes(&b.path));
        let into_sibling = to.iter().rfind(is_array).is_some_and(|other| !other.range.contains(start));
        if !is_sweep && (same_member || into_sibling) {
            return None;
        }
        let may_be_whole = |level: &Level| {
            level.range.addr == start && (level.range.contains(addr) || self.reach.is_pointee())
        };
        let begins_struct = from.iter().take_while(|level| level.path != array.path).any(may_be_whole);
        overrun(self.describe(array), !(begins_struct && (is_sweep || array.ty.size == 0)))
    }

    /// Whether `addr` lies in an array.
    pub fn has_array_at(&self, addr: Addr) -> bool {
        self.ty.is_none() || self.levels(addr).iter().any(|level| is_array(&level))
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
    fn a_place_knows_the_text_before_it() {
        let place = |offset, len| cache().place(AddrRange { addr: at(offset), len });
        assert_eq!(
            (place(56, 8).name, place(56, 8).follows),
            ("cache[1].head".into(), Some("name (char[16])".into()))
        );
        assert_eq!((place(32, 8).follows, place(24, 4).follows), (Some("tag (char[4])".into()), None));
        assert_eq!((place(8, 8).name, place(8, 8).is_text), ("cache[0].name[8..16]".into(), true));
    }

    #[test]
    fn an_overrun_is_told_from_a_whole_copy_and_from_an_index_over_structs() {
        let certainty =
            |start, addr, is_sweep| cache().overrun(at(start), at(addr), is_sweep).map(|it| it.is_certain);
        assert_eq!(cache().overrun(at(24), at(32), true).unwrap().words, "past the end of tag (char[4])");
        assert_eq!(
            [certainty(24, 32, true), certainty(0, 16, true), certainty(0, 16, false)],
            [Some(true), Some(false), Some(true)]
        );
        assert_eq!(
            [
                certainty(0, 8, true),
                certainty(0, 40, false),
                certainty(16, 56, false),
                certainty(0, 24, false)
            ],
            [None; 4]
        );
    }
}
