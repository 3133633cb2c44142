//! Sees when a store's own operands show that it ran off an array.

use super::data::variable_at;
use super::{Accessor, View};
use crate::model::{Addr, AddrRange, Kind, SizeSource, Trap, Type};
use crate::symbols::Image;
use rustc_hash::FxHashMap;
use std::sync::Arc;

#[derive(Clone)]
struct Array {
    name: String,
    bytes: AddrRange,
    /// `None` without debug information.
    ty: Option<Arc<Type>>,
    /// The variable that it is part of, and its address.
    whole: Option<(Addr, Arc<Type>)>,
}

/// The outermost array that starts `offset` bytes into `ty`, with its path.
fn array_starting(ty: &Arc<Type>, offset: u64) -> Option<(String, Arc<Type>)> {
    if matches!(ty.kind, Kind::Array { .. }) {
        return (offset == 0).then(|| (String::new(), ty.clone()));
    }
    let holding = ty
        .visible_members()
        .into_iter()
        .find(|m| (m.offset..m.offset.saturating_add(m.layout.ty.size)).contains(&offset))?;
    let (rest, array) = array_starting(&holding.layout.ty, offset - holding.offset)?;
    Some((format!(".{}{rest}", holding.name), array))
}

fn array_at(view: View, addr: Addr) -> Option<Array> {
    let (module, entry) = variable_at(view, addr).filter(|(_, entry)| !entry.kind.is_code())?;
    let (name, offset) = (Image::readable_name(&entry), module.linked(addr) - entry.addr);
    let Some((whole, _)) = module.image.describe(&entry) else {
        let bytes = AddrRange { addr, len: entry.size };
        return (offset == 0 && entry.size > 8 && entry.size_source == SizeSource::Elf).then_some(Array {
            name,
            bytes,
            ty: None,
            whole: None,
        });
    };
    let (path, ty) = array_starting(&whole, offset)?;
    Some(Array {
        name: name + &path,
        bytes: AddrRange { addr, len: ty.size },
        ty: Some(ty),
        whole: Some((addr - offset, whole)),
    })
}

/// The array that starts at each address that a store was indexed from.
#[derive(Default)]
pub(super) struct Overflows {
    arrays: FxHashMap<Addr, Option<Array>>,
}

impl Overflows {
    pub fn len(&self) -> usize {
        self.arrays.len()
    }

    /// A sentence for a store to `place` that was indexed from the start of some other array.
    pub fn note(
        &mut self,
        view: View,
        trap: &Trap,
        accessor: &Accessor,
        place: AddrRange,
        label: &str,
    ) -> Option<String> {
        let (instruction, registers) = (accessor.instruction.as_ref()?, trap.registers.as_ref()?);
        let store = instruction.operands.iter().find(|operand| operand.writes)?;
        let (form, target) = (store.address?, store.bytes(registers)?);
        let value = |register: Option<u8>| register.map(|number| registers.general[usize::from(number)]);
        // Either register of an unscaled pair may be the array; with one register, the displacement is.
        let origins = match (value(form.base), value(form.index)) {
            (Some(base), Some(index)) => {
                [Some(base.wrapping_add(form.displacement)), (form.shift == 0).then_some(index)]
            }
            (None, None) => return None,
            _ => [Some(form.displacement), None],
        };
        let near = origins
            .into_iter()
            .flatten()
            .map(Addr::new)
            .filter(|&origin| origin.abs_diff(target.addr) < 1 << 20 && !place.contains(origin));
        near.into_iter().find_map(|origin| {
            let array = self.arrays.entry(origin).or_insert_with(|| array_at(view, origin)).as_ref()?;
            // A compiler may reach one array of a struct from the start of another.
            let into_sibling = array.whole.as_ref().is_some_and(|(start, whole)| {
                let offset = place.addr.wrapping_offset_from(*start);
                offset < whole.size && whole.path_to(offset).contains(['[', '('])
            });
            if array.bytes.overlaps(place) || into_sibling {
                return None;
            }
            let (name, offset) = (&array.name, target.addr.wrapping_offset_from(origin) as i64);
            let side = if offset < 0 { "before the start" } else { "past the end" };
            let (part, size) = match array.ty.as_deref() {
                Some(Type { name: ty, kind: Kind::Array { element, .. }, bounds: None, .. }) => {
                    let first_byte = place.addr.max(target.addr).wrapping_offset_from(origin) as i64;
                    (format!("[{}]", first_byte.div_euclid(element.size.max(1) as i64)), ty.clone())
                }
                _ => (format!("{offset:+}"), format!("{} bytes", array.bytes.len)),
            };
            Some(format!(
                "overflow: this store is to {name}{part}, {side} of {name} ({size}), where {label} lies"
            ))
        })
    }
}
