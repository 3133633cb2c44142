//! Writes the invisible characters in JSON text as `\u` escapes.
//!
//! JSON only requires that for U+0000 to U+001F, but a log is also read on a terminal, where U+009B
//! starts a control sequence and U+202E reverses the line. Such a character can only stand inside a
//! string, so the finished text is escaped without parsing it, and the strings keep their values.

use crate::model::is_invisible;
use std::io::{self, Write};

/// serde_json has escaped the control characters below DEL, so only a byte from DEL up can need more.
const DELETE: u8 = 0x7f;

fn needs_no_escape(json: &[u8]) -> bool {
    // Unlike `all`, `max` is compiled to vector instructions.
    json.iter().copied().max() < Some(DELETE)
}

/// The same JSON text, with each invisible character as `\uXXXX`, or as a surrogate pair of them.
fn escaped(json: &[u8]) -> Vec<u8> {
    let mut text = String::with_capacity(json.len());
    for c in String::from_utf8_lossy(json).chars() {
        // A newline here is one between two records.
        if is_invisible(c) && c != '\n' {
            text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            text.push(c);
        }
    }
    text.into_bytes()
}

/// Escapes the JSON text in `out[start..]`.
pub fn escape_from(start: usize, out: &mut Vec<u8>) {
    if !needs_no_escape(&out[start..]) {
        let json = out.split_off(start);
        out.extend(escaped(&json));
    }
}

/// Escapes JSON text on its way to a writer. Each write must consist of whole characters.
pub struct Escaping<W>(pub W);

impl<W: Write> Write for Escaping<W> {
    fn write(&mut self, json: &[u8]) -> io::Result<usize> {
        if needs_no_escape(json) { self.0.write_all(json) } else { self.0.write_all(&escaped(json)) }?;
        Ok(json.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
