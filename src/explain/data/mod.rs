//! Names addresses of data, and tells when a write has run off the end of an array.
//!
//! The functions here name an address by the global symbol that holds it. `object` names the members and elements
//! of any variable, `overrun` is the one test for an overrun, and `overflow` applies that test to a hit.

pub mod object;
pub mod overflow;
pub mod overrun;

use super::SpaceView;
use crate::model::Addr;
use crate::symbols::{Image, SymbolEntry};
use crate::target::Loaded;

/// The symbol that holds `addr`, and the executable, library or kernel module that it belongs to.
fn variable_at(view: SpaceView, addr: Addr) -> Option<(Loaded, SymbolEntry)> {
    let module = if addr.is_in_kernel() {
        view.kernel?.holding(addr, true)?
    } else {
        view.mappings.holding(addr)?.clone()
    };
    let entry = module.symbol_at(addr)?.clone();
    Some((module, entry))
}

/// The symbol that holds `addr`, as `name` or `name+8`.
pub fn symbol_name(view: SpaceView, addr: Addr) -> Option<String> {
    let (module, entry) = variable_at(view, addr)?;
    let name = Image::readable_name(&entry);
    Some(match module.linked(addr) - entry.addr {
        0 => name,
        offset => format!("{name}+{offset}"),
    })
}

/// The symbol that holds `addr` with its member or element, as `name.len`. Without a type, it is [`symbol_name`].
pub fn part_name(view: SpaceView, addr: Addr) -> Option<String> {
    let (module, entry) = variable_at(view, addr)?;
    let Some((ty, _)) = module.image.describe(&entry) else { return symbol_name(view, addr) };
    Some(Image::readable_name(&entry) + &ty.path_to(module.linked(addr) - entry.addr))
}
