//! The note on a hit whose store has run off a global array, such as `overflow: this store is to names[8]`.
//!
//! A hit has only the store's own operands to go by. If one of them is the start of an array, the test in `overrun`
//! decides whether the store has left it. The writer's variables are not read, so locals and heap blocks get no
//! note, and a function that walks over a struct's words through a `void *` may get one wrongly. `why` reads those
//! variables before it names a culprit.

use super::object::{Level, NamedObject, ObjectKind};
use super::overrun::{NearbyObjects, WriteMethod, WriteSpan};
use super::variable_at;
use crate::explain::{Accessor, SpaceView};
use crate::model::{Addr, AddrRange, Kind, Trap, Type};
use crate::symbols::Image;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// A register that is further than this from the store is not looked up, since it seldom holds an array's address.
const MAX_DISTANCE: u64 = 1 << 20;

/// What lies at one address.
struct GlobalAt {
    variable: NamedObject,
    /// The name, bytes and type of the outermost array that starts exactly there.
    array: Option<(String, AddrRange, Arc<Type>)>,
}

/// `None` unless a global variable with a known type holds `addr`.
fn global_at(view: SpaceView, addr: Addr) -> Option<GlobalAt> {
    let (module, entry) = variable_at(view, addr).filter(|(_, entry)| !entry.kind.is_code())?;
    let (ty, _) = module.image.describe(&entry)?;
    let range = AddrRange { addr: module.live(entry.addr), len: ty.size };
    let variable =
        NamedObject { name: Image::readable_name(&entry), range, ty: Some(ty), kind: ObjectKind::Global };
    let array =
        variable.levels(addr).into_iter().find(Level::is_array).filter(|array| array.range.addr == addr);
    let array = array.map(|array| (variable.name_of(&array.path), array.range, array.ty));
    Some(GlobalAt { variable, array })
}

#[derive(Default)]
pub struct OverflowNotes {
    globals: FxHashMap<Addr, Option<GlobalAt>>,
}

impl OverflowNotes {
    pub fn len(&self) -> usize {
        self.globals.len()
    }

    fn global(&mut self, view: SpaceView, addr: Addr) -> Option<&GlobalAt> {
        self.globals.entry(addr).or_insert_with(|| global_at(view, addr)).as_ref()
    }

    /// The note for a store to the watched bytes at `place`, which are called `label`, if it was indexed from the
    /// start of some other array.
    pub fn note(
        &mut self,
        view: SpaceView,
        trap: &Trap,
        accessor: &Accessor,
        place: AddrRange,
        label: &str,
    ) -> Option<String> {
        let (instruction, registers) = (accessor.instruction.as_ref()?, trap.registers.as_ref()?);
        let store = instruction.operands.iter().find(|operand| operand.writes)?;
        let (form, stored) = (store.address?, store.bytes(registers)?);
        let value = |register: Option<u8>| register.map(|number| registers.general[usize::from(number)]);
        // Either register of an unscaled pair may hold the array. With one register, the displacement does.
        let starts = match (value(form.base), value(form.index)) {
            (Some(base), Some(index)) => {
                [Some(base.wrapping_add(form.displacement)), (form.shift == 0).then_some(index)]
            }
            (None, None) => return None,
            _ => [Some(form.displacement), None],
        };
        let reached = stored.intersection(place)?;
        let method = WriteMethod::Index { width: stored.len, is_scaled: form.shift > 0 };
        let starts = starts.into_iter().flatten().map(Addr::new);
        starts
            .filter(|&start| start.abs_diff(stored.addr) < MAX_DISTANCE && !place.contains(start))
            .find_map(|start| self.note_from(view, WriteSpan { start, reached, method }, place, label))
    }

    fn note_from(
        &mut self,
        view: SpaceView,
        span: WriteSpan,
        place: AddrRange,
        label: &str,
    ) -> Option<String> {
        let global = self.global(view, span.start)?;
        let (name, bytes, ty) = global.array.as_ref().filter(|(_, bytes, _)| !bytes.overlaps(place))?.clone();
        let variables = vec![global.variable.clone()];
        let victim = self.global(view, span.reached.addr).map(|global| global.variable.clone());
        span.overrun(&NearbyObjects { variables, victim, ..NearbyObjects::default() })?;
        let offset = span.reached.addr.wrapping_offset_from(span.start) as i64;
        let (part, size) = match &*ty {
            Type { kind: Kind::Array { element, .. }, bounds: None, .. } => {
                (format!("[{}]", offset.div_euclid(element.size.max(1) as i64)), ty.name.clone())
            }
            _ => (format!("{offset:+}"), format!("{} bytes", bytes.len)),
        };
        let side = span.side();
        Some(format!(
            "overflow: this store is to {name}{part}, {side} of {name} ({size}), where {label} lies"
        ))
    }
}
