//! Parses a listing of kernel symbols: `/proc/kallsyms`, a copy of it, or a `System.map`.
//!
//! Each line has an address, a type letter as `nm` prints it, a name, and perhaps a module. A listing has no
//! sizes, so each symbol's size is estimated as the gap to the next symbol. That is a heuristic: padding and
//! unnamed data make it too large. Callers decode the text and report the lines that could not be read.

use super::{SymbolEntry, SymbolKind, SymbolTable, names};
use crate::model::{Error, Result, SizeSource};
use rustc_hash::FxHashMap;
use std::io::{self, Read};
use std::path::Path;

pub use crate::model::runtime::VMLINUX;
/// The next symbol bounds a symbol of another section only if it is at most this far away.
const MAX_GAP_BETWEEN_SECTIONS: u64 = 4096;
/// A distribution's kernel with all its modules lists about 20 MB.
const MAX_FILE_BYTES: u64 = 128 << 20;
/// A symbol's name has at most 512 bytes, so a listing has a line end well within this many.
const MAX_LINE_BYTES: u64 = 64 << 10;
const MAX_BAD_LINES: usize = 100_000;
const FORMAT_HINT: &str = "give a copy of /proc/kallsyms or a System.map, with lines like \
                           `ffffffff81000000 T _stext`, in UTF-8 or in UTF-16 with a byte-order mark";

pub struct Kallsyms {
    /// The name and the symbols of the kernel proper, and then of each module.
    pub parts: Vec<(String, SymbolTable)>,
    /// The size of an address in bytes, judged by the number of digits in the listing.
    pub word: u64,
    /// The numbers of the lines that could not be read, counted from 1.
    pub bad_lines: Vec<usize>,
}

struct ListedSymbol<'a> {
    addr: u64,
    letter: char,
    name: &'a str,
    /// The index in [`Kallsyms::parts`] of the kernel proper or the module that has the symbol.
    part: usize,
}

impl ListedSymbol<'_> {
    /// The type letter reduced to the kind of section, such as `t` for text and `d` for data.
    fn section(&self) -> char {
        match self.letter.to_ascii_lowercase() {
            'w' => 't',
            'v' | 'g' => 'd',
            other => other,
        }
    }
}

impl Kallsyms {
    /// Reads a listing, which may come from a pipe. Input that cannot be a listing is refused early, because
    /// it may never end.
    pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1), Vec::new());
        while let len @ 1.. = (&mut file).take(MAX_LINE_BYTES).read_to_end(&mut bytes)? {
            if len as u64 == MAX_LINE_BYTES
                && memchr::memchr2(b'\n', b'\r', &bytes[bytes.len() - len..]).is_none()
            {
                return Err(io::Error::other("it has a line of more than 64 KiB"));
            }
        }
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(io::Error::other("it is larger than 128 MiB"));
        }
        Ok(bytes)
    }

    /// Parses a listing. `origin` is the name by which errors refer to the text.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        let (mut lines, mut parts, mut bad_lines, mut digits) = (Vec::new(), vec![VMLINUX], Vec::new(), 0);
        let mut part_numbers = FxHashMap::from_iter([(VMLINUX, 0)]);
        for (index, line) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
            if bad_lines.len() > MAX_BAD_LINES {
                let message = format!("more than {MAX_BAD_LINES} lines of {origin} are not kernel symbols");
                return Err(Error::new(message).with_hint(FORMAT_HINT));
            }
            let mut fields = line.split_ascii_whitespace();
            let (addr, letter, name) = match (fields.next(), fields.next(), fields.next()) {
                // `nm` prints no address for an undefined symbol, so such a line starts with its letter.
                (None | Some("U" | "w"), ..) => continue,
                (Some(addr), Some(letter), Some(name)) if letter.len() == 1 => (addr, letter, name),
                _ => ("", "", ""),
            };
            let (Ok(number), Some(letter)) = (u64::from_str_radix(addr, 16), letter.chars().next()) else {
                bad_lines.push(index + 1);
                continue;
            };
            digits = digits.max(addr.len());
            let module = fields.next().map_or(VMLINUX, |module| module.trim_matches(['[', ']']));
            let part = *part_numbers.entry(module).or_insert_with(|| {
                parts.push(module);
                parts.len() - 1
            });
            if !names::is_marker(name) && !matches!(letter, 'U' | 'N' | 'n') {
                lines.push(ListedSymbol { addr: number, letter, name, part });
            }
        }
        if lines.is_empty() {
            return Err(Error::new(format!("{origin} holds no kernel symbols")).with_hint(FORMAT_HINT));
        }
        if lines.iter().all(|line| line.addr == 0 || line.section() == 'a') {
            let hint = "read kallsyms as root (it takes CAP_SYSLOG), with kernel.kptr_restrict at 0 or 1";
            return Err(Error::new(format!("every address in {origin} is zero")).with_hint(hint));
        }
        lines.sort_by_key(|line| line.addr);
        let mut tables = vec![Vec::new(); parts.len()];
        for (line, entry) in lines.iter().zip(entries(&lines)) {
            tables[line.part].extend(entry);
        }
        let parts =
            parts.into_iter().map(str::to_owned).zip(tables.into_iter().map(SymbolTable::new)).collect();
        Ok(Self { parts, word: if digits <= 8 { 4 } else { 8 }, bad_lines })
    }
}

/// Makes a symbol of each of `lines`, which are sorted by address. The padding before a function (`__pfx_`
/// and `__cfi_`) gives `None`, because it only bounds the symbol before it.
fn entries<'a>(lines: &'a [ListedSymbol]) -> impl Iterator<Item = Option<SymbolEntry>> + 'a {
    let marker = |name| lines.iter().find(|line| line.name == name).map(|line| line.addr);
    let per_cpu = marker("__per_cpu_start").unwrap_or(0)..marker("__per_cpu_end").unwrap_or(0);
    let text_start = marker("_stext").or(marker("_text")).unwrap_or(0);
    lines.iter().map(move |line| {
        if line.name.starts_with("__pfx_") || line.name.starts_with("__cfi_") {
            return None;
        }
        let rest = &lines[lines.partition_point(|other| other.addr <= line.addr)..];
        let mut at_next_address = rest.iter().take_while(|next| next.addr == rest[0].addr);
        let bounds = |next: &&ListedSymbol| {
            let gap = next.addr - line.addr;
            next.part == line.part
                && (gap <= MAX_GAP_BETWEEN_SECTIONS || next.section() == line.section() && gap < 1 << 30)
        };
        let gap = at_next_address.find(bounds).map(|next| next.addr - line.addr);
        // Where per-CPU symbols are offsets from 0, those of a module lie beyond `__per_cpu_end` but far
        // below the kernel's code.
        let is_offset =
            line.part != 0 && per_cpu.start == 0 && per_cpu.end > 0 && line.addr < text_start >> 1;
        let kind = match line.section() {
            _ if per_cpu.contains(&line.addr) || is_offset => SymbolKind::PerCpu,
            // Where per-CPU symbols are addresses, only the letter tells a module's from its other variables.
            'a' if line.part != 0 && per_cpu.start != 0 && line.addr >= per_cpu.end => SymbolKind::PerCpu,
            't' => SymbolKind::Function,
            _ => SymbolKind::Data,
        };
        let size_source = if gap.is_some() { SizeSource::Gap } else { SizeSource::Default };
        Some(SymbolEntry {
            global: line.letter.is_ascii_uppercase(),
            weak: matches!(line.letter, 'w' | 'W' | 'v' | 'V'),
            ..SymbolEntry::local(line.name, kind, line.addr, gap.unwrap_or(0), size_source)
        })
    })
}
