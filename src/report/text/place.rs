//! A place: what and where it is, and how its value changed.

use super::Style;
use crate::model::{
    Access, Addr, AddrRange, Backend, Bytes, Kind, Layout, Move, Placed, SizeSource, Step, Value, plural,
    printable,
};

pub fn describe(placed: &Placed, style: Style) -> String {
    let source = match placed.size_source {
        SizeSource::Explicit => "as given",
        SizeSource::Dwarf => "size from DWARF",
        SizeSource::Btf => "size from BTF",
        SizeSource::Sysctl => "size from the sysctl table",
        SizeSource::Elf => "size from the ELF symbol",
        SizeSource::Gap => "an estimate: the gap to the next symbol",
        SizeSource::Default => "default size",
    };
    let at = match (&placed.scope, placed.addr) {
        (Some(scope), _) => format!(" {scope}"),
        (None, Some(addr)) => format!(" at {addr:#x}"),
        (None, None) if placed.access == Access::Execute => String::new(),
        (None, None) => " behind a pointer".into(),
    };
    let ty = placed.type_name().map(|name| format!("{name}, ")).unwrap_or_default();
    let bytes = || plural(placed.layout.byte_len(), "byte");
    let mut size = placed.layout.bits.map_or_else(bytes, |bits| plural(bits.width.into(), "bit"));
    if placed.shape.count() > 1 {
        size += &format!(" in each of {} elements, the first", placed.shape.count());
    }
    let what = match placed.access {
        Access::Execute => format!("execution{at}"),
        Access::Read => format!("{ty}{size}{at} ({source}), reads"),
        Access::Write => format!("{ty}{size}{at} ({source}), writes"),
        Access::ReadWrite => format!("{ty}{size}{at} ({source}), reads and writes"),
    };
    let slots = match placed.backend {
        Some(Backend::Registers) => format!("{} of {} slots", placed.slots_needed, placed.slots_available),
        Some(backend) => format!("by {}", backend.name()),
        None => format!(
            "too large for the registers: needs {} slots of {}",
            placed.slots_needed, placed.slots_available
        ),
    };
    let pointers = match placed.pointer_slots.len() as u64 {
        0 if placed.pinned => ", pinned".into(),
        0 => String::new(),
        count => format!(" ({count} to follow {})", if count == 1 { "the pointer" } else { "the pointers" }),
    };
    let notes: String = placed.notes.iter().map(|note| format!("    note: {}\n", printable(note))).collect();
    format!("{}  {}, {slots}{pointers}\n{notes}", style.strong(&placed.spec), printable(&what))
}

/// Who has moved a place by writing its pointer, and what the place was and is. Nothing for one that has not moved.
pub fn describe_move(placed: &Placed, style: Style) -> String {
    let Some(Move { tid, stack, old, new, .. }) = placed.moved.as_deref() else { return String::new() };
    let [old, new] = [old, new].map(|bytes| Value::decode(&placed.layout, bytes.as_slice()));
    let values = match (&old, &new) {
        (_, Value::Unknown) => String::new(),
        (Value::Unknown, _) => format!("; it is {new}"),
        _ => format!("; it was {old}, and is {new}"),
    };
    let line = format!("its pointer was written by {} in thread {tid}{values}", stack.writer(Addr::NULL));
    format!("    {}\n", style.faint(&line))
}

/// The offset of the first byte that is known to differ, and the bytes from there to the last such, in hex.
fn raw_difference(old: &Bytes, new: &Bytes) -> Option<(usize, String, String)> {
    let range = old.difference(new)?;
    let hex = |bytes: &[Option<u8>]| {
        let pairs =
            bytes[range.clone()].iter().map(|byte| byte.map_or("??".into(), |byte| format!("{byte:02x}")));
        pairs.collect::<Vec<_>>().join(" ")
    };
    Some((range.start, hex(old.as_slice()), hex(new.as_slice())))
}

/// `label` with a `path` into it. An element of a slice goes by its index in the array.
fn within(label: &str, path: &str) -> String {
    let element = || {
        let (array, slice) = label.strip_suffix(']')?.rsplit_once('[')?;
        let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
        let first: u64 = slice.split_once("..")?.0.parse().ok()?;
        Some(format!("{array}[{}]{rest}", first.checked_add(index.parse().ok()?)?))
    };
    let in_section = || {
        let (array, subscripts) = label.strip_suffix(')')?.rsplit_once('(')?;
        (subscripts.contains(':') && path.starts_with('(')).then(|| format!("{array}{path}"))
    };
    element().or_else(in_section).unwrap_or_else(|| match (label.strip_prefix('*'), path.strip_prefix('.')) {
        (Some(pointer), Some(member)) if !pointer.starts_with(['*', '(']) => format!("{pointer}->{member}"),
        (Some(_), _) if !path.is_empty() => format!("({label}){path}"),
        _ => format!("{label}{path}"),
    })
}

/// How far a write has reached, of which only a part is shown. The place is at `addr`.
pub fn reach(placed: &Placed, addr: Addr, written: AddrRange) -> String {
    let [first, last] =
        [written.addr, written.end() - 1].map(|at| placed.at(addr).part(AddrRange { addr: at, len: 1 }).spec);
    format!("{}, from {first} to {last}", plural(written.len, "byte"))
}

/// `label: old -> new`; for an aggregate, only the members that changed.
pub fn transition(label: &str, layout: &Layout, old: &Bytes, new: &Bytes, style: Style) -> String {
    let raw = || raw_difference(old, new).filter(|_| layout.bits.is_none());
    let [old, new] = [old, new].map(|bytes| Value::decode(layout, bytes.as_slice()));
    let is_words = matches!(new, Value::Words(_));
    let shown = |value: &Value| match value {
        // Without a type, a large number is most likely an address or a set of flags.
        Value::Unsigned(word)
            if matches!(layout.ty.kind, Kind::Untyped) && (is_words || *word >> 32 != 0) && *word > 9 =>
        {
            format!("{word:#x} ({word})")
        }
        other => other.to_string(),
    };
    let step = |(path, old, new): (Vec<Step>, &Value, &Value)| {
        let name = within(label, &layout.ty.spell(&path));
        format!("{}: {} -> {}", style.strong(&name), shown(old), style.value(&shown(new)))
    };
    let is_aggregate = matches!(new, Value::Record(_) | Value::List(_) | Value::Words(_));
    match old.differences(&new) {
        // Padding, a virtual base, or what lies past a string's end.
        same if same.is_empty()
            && let Some((offset, old, new)) = raw() =>
        {
            format!(
                "{}: bytes {old} -> {}",
                style.strong(&within(label, &format!("+{offset}"))),
                style.value(&new)
            )
        }
        same if same.is_empty() && is_aggregate => {
            format!("{}: written, with no change", style.strong(label))
        }
        same if same.is_empty() => step((Vec::new(), &old, &new)),
        differences => differences.into_iter().map(step).collect::<Vec<_>>().join(", "),
    }
}
