//! A place: what and where it is, and how its value changed.

use super::Style;
use crate::model::{Access, Bytes, Placed, SizeSource, Value, plural, printable};

pub fn describe(placed: &Placed, style: Style) -> String {
    let source = match placed.size_source {
        SizeSource::Explicit => "as given",
        SizeSource::Dwarf => "size from DWARF",
        SizeSource::Btf => "size from BTF",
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
    let size = placed
        .layout
        .bits
        .map_or_else(|| plural(placed.len, "byte"), |bits| plural(bits.width.into(), "bit"));
    let what = match placed.access {
        Access::Execute => format!("execution{at}"),
        Access::Read => format!("{ty}{size}{at} ({source}), reads"),
        Access::Write => format!("{ty}{size}{at} ({source}), writes"),
        Access::ReadWrite => format!("{ty}{size}{at} ({source}), reads and writes"),
    };
    let slots = if placed.fits() {
        format!("{} of {} slots", placed.slots_needed, placed.slots_available)
    } else {
        format!("too large: needs {} slots of {}", placed.slots_needed, placed.slots_available)
    };
    let pointers = match placed.pointer_slots.len() as u64 {
        0 if placed.pinned => ", pinned".into(),
        0 => String::new(),
        count => format!(" ({count} to follow {})", if count == 1 { "the pointer" } else { "the pointers" }),
    };
    let notes: String = placed.notes.iter().map(|note| format!("    note: {}\n", printable(note))).collect();
    format!("{}  {}, {slots}{pointers}\n{notes}", style.strong(&placed.spec), printable(&what))
}

/// The offset of the first byte that is known to differ, and the bytes from there to the last such, in hex.
fn raw_difference(old: &Bytes, new: &Bytes) -> Option<(usize, String, String)> {
    let (old, new) = (old.as_slice(), new.as_slice());
    let differs = |&at: &usize| old[at].zip(new[at]).is_some_and(|(old, new)| old != new);
    let mut offsets = (0..old.len().min(new.len())).filter(differs);
    let first = offsets.next()?;
    let range = first..=offsets.next_back().unwrap_or(first);
    let hex = |bytes: &[Option<u8>]| {
        let pairs =
            bytes[range.clone()].iter().map(|byte| byte.map_or("??".into(), |byte| format!("{byte:02x}")));
        pairs.collect::<Vec<_>>().join(" ")
    };
    Some((first, hex(old), hex(new)))
}

/// `label: old -> new`; for an aggregate, only the members that changed.
pub fn transition(label: &str, placed: &Placed, old: &Bytes, new: &Bytes, style: Style) -> String {
    let raw = || raw_difference(old, new).filter(|_| placed.layout.bits.is_none());
    let [old, new] = [old, new].map(|bytes| Value::decode(&placed.layout, bytes.as_slice()));
    let is_words = matches!(new, Value::Words(_));
    let shown = |value: &Value| match value {
        // Without a type, a large number is most likely an address or a set of flags.
        Value::Unsigned(word)
            if placed.type_name().is_none() && (is_words || *word >> 32 != 0) && *word > 9 =>
        {
            format!("{word:#x} ({word})")
        }
        other => other.to_string(),
    };
    let step = |(path, old, new): (String, &Value, &Value)| {
        format!("{}: {} -> {}", style.strong(&format!("{label}{path}")), shown(old), style.value(&shown(new)))
    };
    let is_aggregate = matches!(new, Value::Record(_) | Value::List(_) | Value::Words(_));
    match old.differences(&new) {
        // Padding, a virtual base, or what lies past a string's end.
        same if same.is_empty()
            && let Some((offset, old, new)) = raw() =>
        {
            format!("{}: bytes {old} -> {}", style.strong(&format!("{label}+{offset}")), style.value(&new))
        }
        same if same.is_empty() && is_aggregate => {
            format!("{}: written, with no change", style.strong(label))
        }
        same if same.is_empty() => step((String::new(), &old, &new)),
        differences => differences.into_iter().map(step).collect::<Vec<_>>().join(", "),
    }
}
