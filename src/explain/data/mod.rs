//! Names data addresses.

use super::View;
use crate::model::Addr;
use crate::symbols::{Entry, Image};
use crate::target::Loaded;

pub(super) fn variable_at(view: View, addr: Addr) -> Option<(Loaded, Entry)> {
    let module = if addr.is_in_kernel() {
        view.kernel?.holding(addr, true)?
    } else {
        view.mappings.holding(addr)?.clone()
    };
    let entry = module.symbol_at(addr)?.clone();
    Some((module, entry))
}

/// The symbol that holds `addr`, as `name` or `name+8`.
pub fn symbol_name(view: View, addr: Addr) -> Option<String> {
    let (module, entry) = variable_at(view, addr)?;
    let name = Image::readable_name(&entry);
    Some(match module.linked(addr) - entry.addr {
        0 => name,
        offset => format!("{name}+{offset}"),
    })
}

/// The same with the member or element, as `name.len`, where the variable has a type.
pub fn part_name(view: View, addr: Addr) -> Option<String> {
    let (module, entry) = variable_at(view, addr)?;
    let Some((ty, _)) = module.image.describe(&entry) else { return symbol_name(view, addr) };
    Some(Image::readable_name(&entry) + &ty.path_to(module.linked(addr) - entry.addr))
}
