//! Small helpers for sentences.

use std::borrow::Cow;

/// `text` with everything that could steer a terminal written as an escape.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return text.into();
    }
    let mut safe = String::new();
    for c in text.chars() {
        match c {
            '\n' | '\t' | '\r' => safe.extend(c.escape_default()),
            c if c.is_ascii_control() => safe += &format!("\\x{:02x}", c as u8),
            c if steers(c) => safe.extend(c.escape_unicode()),
            c => safe.push(c),
        }
    }
    safe.into()
}

/// The bytes before the first NUL.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// "1 hit", "2 hits".
pub fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A text file as editors save it: UTF-8 or UTF-16, with or without a byte-order mark, and with
/// old Macintosh line ends too. Bytes that are not text become U+FFFD.
pub fn decode_text(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes[2..].as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    };
    if text.contains('\n') { text } else { text.replace('\r', "\n") }
}

/// `name` without the bracketed groups that `open` and `close` enclose.
pub fn without_groups(name: &str, open: char, close: char) -> String {
    let mut depth = 0u32;
    let outside = |&c: &char| {
        depth += u32::from(c == open);
        let was_outside = depth == 0;
        depth -= u32::from(c == close && depth > 0);
        was_outside
    };
    name.chars().filter(outside).collect()
}
