//! The answers of commands that list or show something.

use super::Style;
use super::place::describe;
use crate::model::{Addr, Placed, SizeSource, Symbol, ThreadRow, Value, WatchRow, plural, printable};

pub fn resolved(placed: &Placed, style: Style) -> String {
    let slots = placed.slots.iter().filter(|_| placed.fits());
    let mut text = describe(placed, style);
    text.extend(slots.map(|slot| format!("    slot: {:#x}/{}\n", slot.addr, slot.len)));
    text
}

pub fn symbol(symbol: &Symbol, style: Style) -> String {
    let Symbol { name, addr, len, size_source, kind, module, file } = symbol;
    let size = format!("{}{len}", if *size_source == SizeSource::Gap { "~" } else { "" });
    let origin = match file {
        Some(file) => format!("({module}, {})", file.rsplit('/').next().unwrap_or(file)),
        None => format!("({module})"),
    };
    format!("{addr:#018x} {size:>8}  {kind:12}  {}  {}\n", style.strong(name), style.faint(&origin))
}

pub fn value(expr: &str, value: &Value, text: Option<&(Value, bool)>, style: Style) -> String {
    let text = text.map(|(text, is_cut)| format!(" {text}{}", if *is_cut { "..." } else { "" }));
    format!("{} = {}{}\n", printable(expr), style.value(&value.to_string()), text.unwrap_or_default())
}

pub fn bytes_after_text(bytes: &[(u64, u8)]) -> String {
    const MOST: usize = 32;
    let shown: Vec<String> =
        bytes.iter().take(MOST).map(|(index, byte)| format!("[{index}] = {byte:#04x}")).collect();
    match bytes.len() {
        0 => String::new(),
        1..=MOST => format!("    after its first zero: {}\n", shown.join(", ")),
        all => format!(
            "    after its first zero: {}, and {} more that `hexdump` shows\n",
            shown.join(", "),
            all - MOST
        ),
    }
}

pub fn hexdump(addr: Addr, bytes: &[u8]) -> String {
    let row = |(offset, row): (u64, &[u8])| {
        let digits: Vec<String> = row.iter().map(|byte| format!("{byte:02x}")).collect();
        let letters: String =
            row.iter().map(|&it| if matches!(it, b' '..=b'~') { it.into() } else { '.' }).collect();
        format!("{:#x}  {:47}  |{letters}|\n", addr + offset, digits.join(" "))
    };
    (0..).step_by(16).zip(bytes.chunks(16)).map(row).collect()
}

pub fn watch_row(row: &WatchRow) -> String {
    let state = if row.enabled { "enabled" } else { "disabled" };
    format!("{:>3}  {state:8}  {:>12}  {}\n", row.watch, plural(row.hits, "hit"), printable(&row.spec))
}

pub fn thread_row(row: &ThreadRow) -> String {
    let at = row.stack.frames.first().map(|frame| format!("{}  {}", frame.name(), frame.location()));
    let mark = if row.current { '*' } else { ' ' };
    let line = format!("{mark} {:>7}  {:16}  {}", row.tid, row.comm, at.unwrap_or_default());
    format!("{}\n", printable(&line))
}

pub fn register(&(name, value): &(&str, u64)) -> String {
    format!("{name:6}{value:#018x}  {}\n", value as i64)
}
