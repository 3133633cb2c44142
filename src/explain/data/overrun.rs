//! Proves that a write has left the array, variable or heap block in which it began. It is pure.
//!
//! A proof must not fit correct code, so each rule here says which correct code it keeps out. Where the machine
//! code of a bug is the same as that of a correct program, there is no proof. The caller finds out how the write
//! was made, and which objects its pointer was derived from.

use super::naming::{Level, Object, Reach};
use crate::model::{Addr, AddrRange, Kind, name_of_block};

const MAX_OVERRUN_BYTES: u64 = 16 << 20;

/// How a write got from its start to the watched bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// One store of `width` bytes, with an index. `is_scaled` says that the index was multiplied.
    Index { width: u64, is_scaled: bool },
    /// A string routine such as strcpy or sprintf, which has no business outside its array.
    Text,
    /// memcpy, memset, read or the like, which may cover several members. `is_literal` says that it has
    /// copied nothing but printable characters from read-only memory.
    Block { len: Option<u64>, is_literal: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub start: Addr,
    /// The watched bytes that the write has covered.
    pub reached: AddrRange,
    pub manner: Manner,
}

/// What is known of the memory around a write.
#[derive(Default)]
pub struct Layouts {
    /// What the variables point to from which the write's pointer was derived.
    pub pointees: Vec<Object>,
    /// The global and local variables that hold the start. A compiler may give several the same bytes.
    pub variables: Vec<Object>,
    /// The heap block that holds the start.
    pub block: Option<AddrRange>,
    /// What holds the watched bytes.
    pub victim: Option<Object>,
    /// The writer may see the start through a `void *` or a pointer to numbers, as a generic copy does.
    pub has_untyped_view: bool,
    /// A variable from which the write's pointer was derived points exactly to the start.
    pub is_start_named: bool,
}

/// What one object says about a write.
enum Opinion {
    /// The write has left what these words name.
    Leaves(String),
    /// The write is within the object's bounds, or may be.
    Fits,
    /// The object has no bound that the write must keep.
    Unbounded,
}

impl Stretch {
    /// Words such as "past the end of name (char[16])", if the write is proven to be an overrun.
    pub fn overrun(&self, layouts: &Layouts) -> Option<String> {
        let addr = self.reached.addr;
        if self.start.abs_diff(addr) > MAX_OVERRUN_BYTES {
            return None;
        }
        // A pointer into an arena says more than the arena does.
        let opinions = |objects: &[Object]| -> Vec<Opinion> {
            objects.iter().map(|object| self.opinion(object, layouts)).collect()
        };
        let bound = match agreed(opinions(&layouts.pointees)) {
            Opinion::Leaves(bound) => Some(bound),
            _ => match agreed(opinions(&layouts.variables)) {
                Opinion::Leaves(bound) => Some(bound),
                _ => layouts.block.and_then(|block| self.left_block(block, layouts)),
            },
        };
        let side = if addr < self.start { "before the start" } else { "past the end" };
        bound.map(|bound| format!("{side} of {bound}"))
    }

    /// The block's slack counts as part of it. An index must count from a variable that points to the block's first
    /// byte, since a constant that is folded into the base may lead to the block before. A wider store at a byte
    /// offset may be through a relative pointer.
    fn left_block(&self, block: AddrRange, layouts: &Layouts) -> Option<String> {
        let began_in_block = match self.manner {
            Manner::Index { width, is_scaled } => {
                self.start == block.addr && layouts.is_start_named && (is_scaled || width == 1)
            }
            Manner::Text | Manner::Block { .. } => true,
        };
        (began_in_block && self.reached.addr >= block.end()).then(|| name_of_block(Some(block.len), None))
    }

    fn opinion(&self, object: &Object, layouts: &Layouts) -> Opinion {
        let levels = object.levels(self.start);
        if let Some(depth) = bounded_array(object, &levels)
            && !levels[depth].range.contains(self.reached.addr)
            && self.must_stay_in_array(object, &levels[..=depth], layouts)
        {
            return Opinion::Leaves(object.describe(&levels[depth]));
        }
        if object.range.contains(self.reached.addr) {
            Opinion::Fits
        } else if object.reach.is_pointee() || matches!(self.manner, Manner::Index { .. }) {
            // More may follow a pointee, and a compiler may index one variable from the address of another.
            Opinion::Unbounded
        } else {
            Opinion::Leaves(format!("{} ({} bytes)", object.name, object.range.len))
        }
    }

    /// Whether no correct program leaves the array at the end of `levels` in this manner.
    fn must_stay_in_array(&self, object: &Object, levels: &[Level], layouts: &Layouts) -> bool {
        let [outer @ .., array] = levels else { return false };
        let Kind::Array { element, .. } = &array.ty.kind else { return false };
        let addr = self.reached.addr;
        let has_left_variable = !object.reach.is_pointee() && !object.range.contains(addr);
        match self.manner {
            Manner::Text => element.size == 1 || has_left_variable,
            // A copy or fill of whole members is correct. One that ends inside the watched number is not, and
            // neither is one that puts the letters of a string literal into a pointer.
            Manner::Block { len, is_literal } => {
                let victim = object.levels(addr).pop().filter(|level| level.ty.number().is_some());
                let is_damaged = victim.is_some_and(|victim| {
                    let end = len.map(|len| self.start.wrapping_add(len));
                    let is_torn = end.is_some_and(|end| victim.range.addr < end && end < victim.range.end());
                    is_torn || is_literal && element.size == 1 && matches!(victim.ty.kind, Kind::Pointer(_))
                });
                has_left_variable || is_damaged
            }
            Manner::Index { width, is_scaled } => {
                // An array at the start of a struct has the struct's address. A loop over the bytes or words
                // of the whole struct, or a member's offset from a table, then looks like an index.
                let begins_struct = outer
                    .iter()
                    .any(|level| level.range.addr == array.range.addr && level.range.contains(addr));
                let is_generic = layouts.has_untyped_view && object.reach != Reach::Pointee;
                let may_walk_struct = begins_struct && (element.size == 1 || !is_scaled || is_generic);
                // With the index in a pointer to structs, the store may be to another one of them.
                let may_be_next_struct = object.reach.is_pointee() && !object.range.contains(addr);
                let victim = if object.range.contains(addr) { Some(object) } else { layouts.victim.as_ref() };
                width <= element.size && !may_walk_struct && !may_be_next_struct && !self.may_index(victim)
            }
        }
    }

    /// Whether the store may be a correct one to an array around the watched bytes. Compilers fold constants
    /// into the base, as for `a[i - 1]`, so that the base alone does not tell which array is meant.
    fn may_index(&self, victim: Option<&Object>) -> bool {
        let addr = self.reached.addr;
        let Some(victim) = victim else { return addr < self.start };
        let levels = victim.levels(addr);
        let is_other_element = |pair: &[Level]| pair[0].is_array() && !pair[1].range.contains(self.start);
        let is_scalar = levels.last().is_some_and(|level| level.ty.number().is_some());
        let may_be_array = victim.reach.is_pointee() && !victim.range.contains(self.start);
        !is_scalar || may_be_array || levels.windows(2).any(is_other_element)
    }
}

/// One object that the write fits outweighs any that it leaves.
fn agreed(opinions: Vec<Opinion>) -> Opinion {
    let weight = |opinion: &Opinion| match opinion {
        Opinion::Fits => 0,
        Opinion::Leaves(_) => 1,
        Opinion::Unbounded => 2,
    };
    opinions.into_iter().min_by_key(weight).unwrap_or(Opinion::Unbounded)
}

/// The depth of the innermost array among `levels`, unless its declared length is no bound. Which member of a
/// union is in use is not known, so no array inside one counts. A trailing array may have been given more room:
/// behind a pointee, or by the members that follow its struct in an outer one.
fn bounded_array(object: &Object, levels: &[Level]) -> Option<usize> {
    let known = levels.iter().position(|level| level.is_overlaid).unwrap_or(levels.len());
    let depth = levels[..known].iter().rposition(Level::is_array)?;
    let is_stub = matches!(levels[depth].ty.kind, Kind::Array { count: None | Some(0 | 1), .. });
    let is_trailing = levels[..=depth].iter().all(|level| level.is_last);
    let ends_inner_struct = matches!(&levels[..=depth], [.., outer, inner, array]
        if array.is_last && array.range.addr > inner.range.addr && !inner.is_array() && !outer.is_array());
    let may_have_more_room = is_stub || ends_inner_struct || (is_trailing && object.reach.is_pointee());
    if may_have_more_room { None } else { Some(depth) }
}

#[cfg(test)]
mod tests;
